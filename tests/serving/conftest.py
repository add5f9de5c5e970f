import pytest

from tests.serving.probes import left_unharmed


@pytest.fixture
def server(module_server):
    """The server that the test's module starts, checked after each test."""
    with left_unharmed(module_server):
        yield module_server
