"""Fetching a network, from a stand-in for the hub on loopback."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from safetensors.torch import load_file, save

from can_flower.errors import InputError
from can_flower.models.classifier import Classifier, with_published
from server_app.settings.reading import load_settings
from tests.support import stand_ins

OLD, NEW = "a" * 40, "b" * 40


class Answering(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, _, name, _, revision, file = self.path.split("/")
        revision = self.server.newest if revision == "main" else revision
        body = self.server.revisions.get(revision, {}).get(file, b"")
        fault = "EntryNotFound" if revision in self.server.revisions else "RevisionNotFound"
        status, fault = {"gated": (401, "GatedRepo"), "absent": (401, "RepoNotFound")}.get(name, (404, fault))
        found = body and status != 401
        self.send_response(200 if found else status)
        headers = {"X-Repo-Commit": revision, "ETag": hashlib.sha256(body).hexdigest(), "Content-Length": len(body)}
        for header in (headers if found else {"X-Error-Code": fault, "Content-Length": 0}).items():
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def use_hub(monkeypatch, cache, port):
    constants = {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": False, "ENDPOINT": f"http://127.0.0.1:{port}"}
    constants["HUGGINGFACE_CO_URL_TEMPLATE"] = constants["ENDPOINT"] + "/{repo_id}/resolve/{revision}/{filename}"
    constants["HF_HUB_DISABLE_TELEMETRY"] = constants["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = True
    for name, value in constants.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return stand_ins.image_model(tmp_path_factory.mktemp("published"), "dinov2")


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    """In its newer revision the class token is larger by 1, and the weights are in two shards."""
    files, weights = {each.name: each.read_bytes() for each in published.iterdir()}, weights_of(published)
    weights["dinov2.embeddings.cls_token"] += 1
    places = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(weights)}
    shards = {file: save({name: weights[name] for name in places if places[name] == file}) for file in places.values()}
    index = {"model.safetensors.index.json": json.dumps({"weight_map": places}).encode(), "model.safetensors": b""}
    with ThreadingHTTPServer(("127.0.0.1", 0), Answering) as server:
        server.revisions, server.newest = {OLD: files, NEW: files | shards | index}, OLD
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        use_hub(monkeypatch, tmp_path / "cache", server.server_port)
        yield server
        server.shutdown()


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def looked_up(*overrides):
    return with_published(load_settings("dinov2", overrides))


def added_to_the_class_token(settings, published):
    token = Classifier.initial(settings).backbone.network.embeddings.cls_token
    return round((token - weights_of(published)["dinov2.embeddings.cls_token"]).mean().item(), 5)


def test_a_model_that_changes_between_two_files_is_taken_at_the_recorded_revision(hub, published):
    settings = looked_up("model.name=hf/tiny/dinov2")
    hub.newest = NEW

    assert settings.model.published.revision == OLD and added_to_the_class_token(settings, published) == 0


def test_a_named_revision_is_read_from_its_shards_and_then_from_disk(hub, published, tmp_path):
    assert added_to_the_class_token(looked_up(f"model.name=hf/tiny/dinov2@{NEW}"), published) == 1

    hub.revisions.clear()
    copy = f"model.weights={tmp_path}/cache/models--tiny--dinov2/snapshots/{NEW}"
    assert added_to_the_class_token(looked_up(f"model.name=hf/tiny/dinov2@{NEW}"), published) == 1
    assert added_to_the_class_token(looked_up("model.name=hf/tiny/absent", copy), published) == 1


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gated", "gated: accept its terms .* HF_TOKEN"), ("absent", "no such model"), ("dinov2@v9", "no revision 'v9'")],
)
def test_a_refusal_of_the_hub_is_given_with_its_cause(hub, name, cause):
    with pytest.raises(InputError, match=cause):
        looked_up(f"model.name=hf/tiny/{name}")


def test_a_model_with_only_a_pickle_is_refused(hub):
    del hub.revisions[OLD]["model.safetensors"]

    with pytest.raises(InputError, match="no weights as safetensors"):
        Classifier.initial(looked_up("model.name=hf/tiny/dinov2"))


@pytest.mark.parametrize("listens", [False, True])
def test_a_hub_that_refuses_or_is_silent_is_tried_once_and_both_remedies_are_named(tmp_path, monkeypatch, listens):
    monkeypatch.setattr("can_flower.models.hub.HUB_SECONDS", 0.05)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("It would try for minutes."))
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        use_hub(monkeypatch, tmp_path, port.getsockname()[1])

        with pytest.raises(InputError, match=r"cannot be reached.* model\.weights=FOLDER .* preset `patches`"):
            looked_up()
