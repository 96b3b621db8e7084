"""Downloading backbones, from a local server that implements the hub's file endpoint."""

import hashlib
import logging
import re
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import tiny_runs
from huggingface_hub import constants, scan_cache_dir
from saved_predictions import copy_everyday_in_float
from tag_data import draw_tag_image

import foveate

REPOSITORY = "timm/vit_small_patch14_reg4_dinov2.lvd142m"
REVISION = "c04b5193082a8d5b0c4856c7937384a48136c5de"


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.request_paths.append(self.path)
        content = self.server.files.get(self.path, b"")
        self.send_response(200 if content else 404)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", REVISION)
        self.send_header("X-HF-Warning", f"{self.server.server_port}; Unauthenticated request.")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.files[self.path])

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def everyday(tmp_path_factory):
    """A model directory with the default backbone, its scores, and that backbone's file."""
    directory = copy_everyday_in_float(tmp_path_factory.mktemp("everyday") / "model")
    scores = foveate.load(directory).predict(draw_tag_image()).scores
    [repository] = (each for each in scan_cache_dir().repos if each.repo_id == REPOSITORY)
    return directory, scores, repository.repo_path / "snapshots" / REVISION / "model.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A server without files, which the client uses with an empty cache."""
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.request_paths = {}, []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("task", ["tag", "classify", "detect"])
def test_every_preset_requests_a_commit_hash(hub, tmp_path, task):
    data = tiny_runs.prepare_tiny_run(task, tmp_path / "data")["data"]
    for preset in ("default", "fast", "best", "paper"):
        name = tomllib.loads(foveate.config(task, preset))["backbone"]["name"]
        if name == "Conv-4":  # It has no pretrained weights.
            continue
        with pytest.raises(foveate.FoveateError) as raised:
            foveate.train(task, data, out=tmp_path / preset, preset=preset)
        assert raised.value.subject == name
        pattern = rf"/timm/{name}/resolve/[0-9a-f]{{40}}/model.safetensors"
        assert any(re.fullmatch(pattern, path) for path in hub.request_paths), preset


def test_backbone_is_downloaded_once_and_without_warnings(everyday, hub, caplog):
    directory, expected_scores, weights_path = everyday
    hub.files[f"/{REPOSITORY}/resolve/{REVISION}/model.safetensors"] = weights_path.read_bytes()
    assert foveate.load(directory).predict(draw_tag_image()).scores == expected_scores
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []
    assert hub.request_paths
    hub.request_paths.clear()
    foveate.load(directory)
    assert hub.request_paths == []


def test_backbone_cached_at_another_revision_loads_offline(everyday, hub, monkeypatch):
    directory, expected_scores, weights_path = everyday
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(foveate.FoveateError):
        foveate.load(directory)
    cached = Path(constants.HF_HUB_CACHE, f"models--{REPOSITORY.replace('/', '--')}")
    (snapshot := cached / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (snapshot / "model.safetensors").symlink_to(weights_path)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(snapshot.name)
    assert foveate.load(directory).predict(draw_tag_image()).scores == expected_scores
