import pytest

from tests.api.live_server import LiveServer
from tests.text.tokenizer_files import SMOL, hub_text


@pytest.fixture(scope="module")
def start_server():
    """Servers are stopped together at the end, since each takes uvicorn a fifth of a second."""
    servers = []

    def start(text=None, **options):
        servers.append(LiveServer(text or hub_text(SMOL), **options))
        return servers[-1]

    yield start
    for server in servers:
        server.http.close()
        server.uvicorn.should_exit = True
    for server in servers:
        server.thread.join()


@pytest.fixture
def api(start_server):
    return start_server()
