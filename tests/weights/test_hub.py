"""What happens when the hub is down, is silent or refuses. Each hub here is a socket of the test's."""

import shutil
import socket
import threading
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub.constants
import internals
import pytest
import tiny
from command import call

from draftwood import DraftwoodError, DraftwoodWarning
from draftwood.loading.source import ModelSource
from draftwood.weights.hub import DownloadSizes
from draftwood.weights.names import resolve_name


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


@pytest.mark.parametrize(
    ("url", "name", "revision"),
    [
        ("hf.co/org/repo", "org/repo", None),
        ("hf.co/org/repo:Q4_K_M", "org/repo:Q4_K_M", None),
        ("https://huggingface.co/gpt2/tree/v1/", "gpt2", "v1"),
        ("https://huggingface.co/org/repo/?library=transformers", "org/repo", None),
        ("https://huggingface.co/org/repo/blob/main/config.json", "org/repo", "main"),
        ("https://huggingface.co/org/repo/tree/refs%2Fpr%2F3/Q8_0", "org/repo:Q8_0", "refs/pr/3"),
        ("https://huggingface.co/org/repo/resolve/abc/Q8_0/a%20b.gguf?download=true", "org/repo:Q8_0/a b.gguf", "abc"),
        ("huggingface.company/repo", "huggingface.company/repo", None),
    ],
)
def test_a_url_is_a_name_and_a_revision(url, name, revision):
    assert resolve_name(url) == (name, revision)


def test_a_revision_is_followed_or_refused(use_hub, target, tmp_path):
    repository = tmp_path / "models--org--cached"
    (repository / "refs").mkdir(parents=True)
    for branch, commit in (("main", "a" * 40), ("old", "b" * 40)):
        shutil.copytree(target, repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        use_hub(not_listening.getsockname()[1])
        assert ModelSource("hf.co/org/cached").files.folder.name == "a" * 40
        assert ModelSource("org/cached", revision="old").files.folder.name == "b" * 40
        assert ModelSource("https://huggingface.co/org/cached/tree/old").files.folder.name == "b" * 40
    for name, message in (("hf.co/org/cached/tree/main", "Leave one out"), (target, "has no revision")):
        with pytest.raises(DraftwoodError, match=message):
            ModelSource(name, revision="old")
    with pytest.raises(DraftwoodError, match="not the address of a model"):
        ModelSource("hf.co/datasets/org/repo")


def test_pull_fetches_the_shards_that_an_index_lists_and_the_drafter(similar, tmp_path, monkeypatch, capsys):
    remote = {"org/model": tiny.write_model(tmp_path / "remote", shard="40KB"), "org/drafter": similar}
    index = remote["org/model"] / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"part[a]-'))
    for shard in remote["org/model"].glob("model-*"):
        shard.rename(shard.with_name(shard.name.replace("model-", "part[a]-")))

    def download(name, allow_patterns, **_):
        (folder := tmp_path / name).mkdir(parents=True, exist_ok=True)
        for file in remote[name].iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, folder)
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr("draftwood.weights.hub.hub_silence", lambda *_: None)
    monkeypatch.setattr(
        "draftwood.loading.drafter_choice.suggestions", lambda *_: [("./gone", ""), ("org/drafter", "")]
    )
    with pytest.warns(DraftwoodWarning, match="Not drafting with ./gone"):
        assert call(capsys, "pull", "hf.co/org/model")[2].endswith("Model: org/model\nDrafter: org/drafter\n")
    assert internals.load(tmp_path / "org/model", tmp_path / "org/drafter").drafter.name.endswith("drafter")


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
