import io
import socket
from contextlib import suppress
from http.client import HTTPResponse
from urllib.parse import urlsplit

import httpx
import pytest
from server_process import run_server_process
from tiny_runs import draw_random_image

import foveate
from foveate.serving.access import resolve_token


@pytest.fixture(autouse=True)
def _unset_token(monkeypatch):
    monkeypatch.delenv("FOVEATE_TOKEN", raising=False)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.other.test"])
def test_other_host_requires_a_token(host, monkeypatch):
    with pytest.raises(foveate.FoveateError, match="FOVEATE_TOKEN"):
        resolve_token(host, None)
    monkeypatch.setenv("FOVEATE_TOKEN", "secret")
    assert resolve_token(host, None) == "secret"


def test_arguments_are_validated_before_the_model_is_loaded(run_cli, tmp_path):
    status, _, error = run_cli("serve", "missing", "--host", "192.0.2.1")
    assert status == 2 and "FOVEATE_TOKEN" in error
    (tmp_path / "token").write_text("\n")
    status, _, error = run_cli("serve", "missing", "--token-file", tmp_path / "token")
    assert status == 2 and "token" in error
    with pytest.raises(foveate.FoveateError, match="--max-queue 0"):
        foveate.serve("missing", max_queue=0)


def test_output_requires_enrollment_and_the_port_must_be_free(get_tiny_run, tmp_path):
    model = get_tiny_run("tag").model
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(foveate.FoveateError, match="--allow-enroll"):
            foveate.serve(model, port=port, out=tmp_path / "model")
        with pytest.raises(foveate.FoveateError, match=str(port)):
            foveate.serve(model, port=port)


def wait_until_closed(address):
    with suppress(ConnectionError):
        while True:
            with socket.create_connection(address) as connection:
                connection.settimeout(0.05)
                with suppress(TimeoutError):
                    connection.recv(1)


def test_sigterm_finishes_the_request_in_progress(get_tiny_run, tmp_path):
    draw_random_image(0).save(image := io.BytesIO(), "PNG")
    (token_path := tmp_path / "token").write_text("secret\n")
    arguments = "serve", get_tiny_run("tag").directory, "--token-file", token_path
    with run_server_process(*arguments) as (process, url):
        assert httpx.get(f"{url}api/model", trust_env=False, timeout=60).status_code == 401
        request = httpx.Request("POST", url, files={"picture": image.getvalue()})
        headers = {**request.headers, "Authorization": "Bearer secret", "Expect": "100-continue"}
        lines = ["POST /api/predict HTTP/1.1", *map(": ".join, headers.items()), "\r\n"]
        address = "127.0.0.1", urlsplit(url).port
        with socket.create_connection(address, timeout=60) as connection:
            connection.sendall("\r\n".join(lines).encode())
            assert connection.recv(100).startswith(b"HTTP/1.1 100")
            process.terminate()
            wait_until_closed(address)
            connection.sendall(request.read())
            (response := HTTPResponse(connection)).begin()
            assert response.status == 200 and b"scores" in response.read()
        assert process.wait(60) == 0
