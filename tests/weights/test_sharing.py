"""Model cards, `Model.save`, and loading from a mock of the Hugging Face Hub on the loopback interface."""

import hashlib
import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import jax
import numpy as np
import pytest
from huggingface_hub import constants

import axolotl_jax as ax
from axolotl_jax.models.variants import TINY
from axolotl_jax.weights.model_directory import License, read_weights

COMMIT = "1" * 40
PROVENANCE = {
    "stage": "flow",
    "steps": 2000,
    "batch_size": 8,
    "objects": 40,
    "averaged_with_initial_model": True,
    "started_from": {"models": [{"converted_from": "Hunyuan3D-2.1"}]},
    "autoencoder": {"stage": "autoencoder", "steps": 0},
}


@pytest.fixture
def model():
    params = {"vae": {"kernel": np.arange(6.0).reshape(2, 3)}, "dit": {"bias": np.ones(2)}}
    return ax.Model(TINY, params, License(("MIT",)), PROVENANCE).with_sampling(steps=7)


@pytest.fixture
def hub_requests(model, tmp_path, monkeypatch):
    """The paths requested from a mock Hub, which serves `model` and a Python file as the repository `lab/shapes`."""
    directory = tmp_path / "repository"
    model.save(directory)
    (directory / "modeling.py").write_text("raise SystemExit")
    files = {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    requested_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            requested_paths.append(path)
            status = 200
            if path.startswith("/api/models/lab/shapes/tree"):
                entries = [
                    {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                    for name, content in files.items()
                ]
                body = json.dumps(entries).encode()
            elif path.startswith("/api/models/lab/shapes"):
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "lab/shapes", "sha": COMMIT, "siblings": siblings}).encode()
            elif path.startswith("/lab/shapes/resolve/"):
                body = files[path.partition(f"{COMMIT}/")[2]]
            else:
                status, body = 404, b"{}"
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.chdir(tmp_path)
        yield requested_paths
        server.shutdown()


def test_save_writes_model_card_from_provenance(model, tmp_path):
    model.save(tmp_path)
    card = huggingface_hub.RepoCard.load(tmp_path / "README.md")
    assert card.data.license == "mit"
    assert "flow stage, 2,000 steps of batch size 8 on 40 objects, then averaged with the initial model" in card.text
    assert "Initial model: converted from Hunyuan3D-2.1" in card.text
    assert "Autoencoder: random initialization" in card.text


def test_save_leaves_existing_readme_unchanged(model, tmp_path):
    (tmp_path / "README.md").write_text("Notes")
    model.save(tmp_path)
    assert (tmp_path / "README.md").read_text() == "Notes"
    assert read_weights(tmp_path).config.sampling.steps == 7


def test_save_replaces_generated_card_and_keeps_edited_card(model, tmp_path):
    card_path = tmp_path / "README.md"
    model.save(tmp_path)
    replace(model, license=License(("<b>Lab</b>\n# terms",))).save(tmp_path)
    assert r"License: \<b\>Lab\</b\> # terms;" in card_path.read_text()
    expected = card_path.read_text() + "Intended use: bottles.\n"
    card_path.write_text(expected)
    model.save(tmp_path)
    assert card_path.read_text() == expected


def test_save_rejects_work_directory(model, tmp_path):
    (tmp_path / "run.json").write_text("{}")
    with pytest.raises(ax.InputError, match="work directory of a training run"):
        model.save(tmp_path)


def test_weights_fingerprint_depends_only_on_values(model):
    params = {"dit": {"bias": np.ones(2, np.float32)}}
    expected = hashlib.sha256(params["dit"]["bias"].tobytes()).hexdigest()
    assert replace(model, params=jax.device_put(params)).weights_fingerprint == expected != model.weights_fingerprint


def test_load_downloads_only_model_files_from_hub(model, hub_requests):
    loaded_model = ax.load("lab/shapes")
    jax.tree.map(np.testing.assert_array_equal, loaded_model.params, model.params)
    assert (loaded_model.config, loaded_model.license) == (model.config, model.license)
    assert not any(path.endswith(".py") for path in hub_requests)
    with pytest.raises(ax.InputError, match="lab/absent: could not download"):
        ax.load("lab/absent")


def test_load_does_not_send_mistyped_local_path_to_hub(hub_requests):
    with pytest.raises(ax.InputError, match="neither a model directory"):
        ax.load("repository/absent")
    assert not hub_requests
