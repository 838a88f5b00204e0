"""What happens when the hub is down, is silent or refuses. Each hub here is a socket of the test's."""

import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub.constants
import pytest

from draftwood import DraftwoodError
from draftwood.loading.source import ModelSource
from draftwood.weights.hub import DownloadSizes


@pytest.fixture
def use_hub(tmp_path, monkeypatch):
    def use_hub(port):
        endpoint = f"http://127.0.0.1:{port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)

    return use_hub


def test_a_hub_that_is_down_is_an_error_unless_the_model_is_cached(use_hub, target, tmp_path):
    repository = tmp_path / "models--org--cached"
    shutil.copytree(target, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    downloads = DownloadSizes()
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        use_hub(not_listening.getsockname()[1])
        with pytest.raises(DraftwoodError, match="the hub cannot be reached"):
            downloads.size("org/other")
        assert downloads.size("org/cached") == 0


@pytest.mark.parametrize("name", ["org/model", "org/model-GGUF:Q4_K_M"])
def test_a_silent_hub_is_an_error(name, use_hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        use_hub(silent.getsockname()[1])
        with pytest.raises(DraftwoodError, match=r"cannot be reached \(no reply within 0\.1 seconds"):
            ModelSource(name)


def test_a_refusal_concerns_only_its_own_model(use_hub):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
            self.end_headers()

    downloads = DownloadSizes()
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        use_hub(server.server_port)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            for name, message in (("org/gated", "it is gated"), ("org/missing", "no such model")):
                with pytest.raises(DraftwoodError, match=message):
                    downloads.size(name)
        finally:
            server.shutdown()
