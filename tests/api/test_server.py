import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from packhorse.api.server import listen
from packhorse.errors import SettingsError
from tests.text.tokenizer_files import small_text

PROGRAM = """
import logging, pathlib, sys
from packhorse.api.app import create_app
from packhorse.api.server import listen, serve
from packhorse.text.model_text import ModelText
from tests.api.scripted_service import ScriptedService

logging.basicConfig(level=logging.INFO, format="%(message)s")
service, text = ScriptedService(), ModelText.load(pathlib.Path(sys.argv[1]))
service.script = [6] * 16
serve(create_app(service, text, model_name="m", api_key=None), listen("127.0.0.1", 0))
sys.exit(service.running)
"""


def test_a_reserved_port_refuses_clients_and_a_second_server():
    with listen("127.0.0.1", 0) as sock:
        host, port = sock.getsockname()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((host, port))
        with pytest.raises(SettingsError, match=f"{port}.*--port"):
            listen(host, port)


@pytest.mark.parametrize("port", [-1, 70_000])
def test_a_port_out_of_range(port):
    with pytest.raises(SettingsError, match=str(port)):
        listen("127.0.0.1", port)


def test_a_port_is_busy_while_served_and_free_straight_after(api):
    api.http.get("/health")  # the server will close this connection, which then lingers on its port
    with pytest.raises(SettingsError, match="in use"):
        listen(*api.address)
    api.uvicorn.should_exit = True
    api.thread.join()
    with listen(*api.address) as sock:
        assert sock.getsockname() == api.address


def test_connections_send_without_delay(api):
    api.http.get("/health")
    [connection] = api.uvicorn.server_state.connections
    assert connection.transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_process_cleanly_and_only_the_url_is_logged(tmp_path, stop):
    small_text(tmp_path)
    command = [sys.executable, "-c", PROGRAM, tmp_path]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stderr.readline().removeprefix("Serving at ").strip()
            reply = httpx.post(f"{url}/v1/completions", json={"prompt": "private"}, trust_env=False)
            assert reply.json()["choices"][0]["text"] == "a" * 16
            process.send_signal(stop)
            assert (process.wait(20), process.stderr.read()) == (0, "")
        finally:
            process.kill()
