"""Hub names, through the real client and a stand-in for the Hub on localhost."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pytest
from huggingface_hub import constants, hf_hub_download

from drafthead.errors import UnreadableError
from drafthead.models.loading.pretrained import load_chat, load_pretrained
from drafthead.models.loading.resolve import UnavailableError, find_folder
from tests.helpers import reference_model
from tests.models.families import with_lora

NAME, COMMIT = "team/tiny", "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves `server.files` as NAME. As on the Hub, anyone may list a gated repository."""

    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        if self.server.is_down:
            self.reply(503)
        elif NAME not in path:
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files]
            self.reply(200, body=json.dumps(tree).encode())
        elif path.startswith("/api/"):
            info = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            self.reply(200, body=json.dumps(info).encode())
        elif self.server.gate:
            self.reply(self.server.gate, {"X-Error-Code": "GatedRepo"})
        else:
            body = files[path.rpartition("/")[2]]
            self.reply(200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}, body)

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@pytest.fixture
def hub(tiny_folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in tiny_folder.iterdir()}
        server.gate, server.is_down = None, False
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for key, value in settings.items():
            monkeypatch.setattr(constants, key, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("what", "status"), [("model", 401), ("model", 403), ("head", 401)])
def test_a_gated_repository_asks_for_the_licence_and_a_login(hub, what, status):
    hub.gate = status
    with pytest.raises(UnavailableError, match=f"{what} {NAME} is gated: accept .* log in"):
        find_folder(NAME, what)
    hub.gate = None
    assert (find_folder(NAME, what) / "model.safetensors").exists()


def test_an_unknown_repository_is_not_found(hub):
    with pytest.raises(UnavailableError, match="team/other was not found"):
        find_folder("team/other", "model")


@pytest.mark.parametrize("cause", ["offline", "down"])
def test_a_model_used_once_loads_without_the_hub_as_the_same_model(hub, monkeypatch, cause):
    first = load_pretrained(NAME)
    hub.is_down = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", cause == "offline")
    second = load_pretrained(NAME)
    assert (second.folder, second.model.spec) == (first.folder, first.model.spec)
    assert second.model.spec.name == NAME
    assert second.chat.fingerprint() == first.chat.fingerprint()
    with pytest.raises(UnavailableError, match="download from the Hub failed"):
        load_pretrained("team/other")


def test_the_files_that_transformers_downloaded_serve_offline(hub, tiny, monkeypatch):
    needed = list(hub.files)
    hub.files["trainer_state.json"], hub.gate = b"{}", 401
    with pytest.raises(UnavailableError):
        find_folder(NAME, "model")  # which caches the list of files
    hub.gate = None
    for name in needed:
        hf_hub_download(NAME, name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_pretrained(NAME).model.spec.fingerprint == tiny.model.spec.fingerprint


def test_a_lora_loads_by_name_and_then_offline(hub, tiny, tmp_path, monkeypatch):
    with_lora(reference_model(tiny)).save_pretrained(folder := tmp_path / "lora")
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    expected = load_pretrained(folder).model.spec.fingerprint
    assert load_chat(NAME)[0].fingerprint() == tiny.chat.fingerprint()
    assert load_pretrained(NAME).model.spec.fingerprint == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_pretrained(NAME).model.spec.fingerprint == expected


def test_another_users_cache_is_a_permission_error(monkeypatch):
    error = PermissionError(13, "Permission denied", "hub/refs/main")
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=error))
    with pytest.raises(UnreadableError, match=r"hub/refs/main.*Permission denied"):
        find_folder(NAME, "model")
