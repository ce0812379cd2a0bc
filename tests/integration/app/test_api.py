"""The HTTP API, and the guard before it."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from starlette.testclient import TestClient

from benchmarks.federation import wait_for
from can_flower import load_model
from can_flower.errors import InputError
from can_flower.hosting.kit import Address
from can_flower.storage.files import file_digest
from client_app.web import guard
from client_app.web.guard import Guard
from client_app.web.inference import Batcher
from server_app.cli.main import execute
from server_app.editing import classes
from server_app.hosting import kits
from tests import support
from tests.support.app import TOKEN, App


def upload(pixels, name="a.png"):
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return "files", (name, content.getvalue())


def uploads(colour, count):
    return list(map(upload, support.pictures(colour, count, seed=5)))


def test_each_file_gets_the_answer_of_predict_or_its_own_error(app, root):
    pictures = [support.pictures(name, 1, seed=5)[0] for name in ("red", "pink")]
    files = [upload(pictures[0], "../<b>.png"), ("files", ("notes.txt", b"hello")), upload(pictures[1])]

    red, broken, pink = app.client.post("/predict?top=2", files=files).json()["predictions"]

    expected = load_model(root / "run").top(pictures, 2)
    assert (red["file"], red["class"], red["unknown"], pink["unknown"]) == ("../<b>.png", "red", False, True)
    assert [(each["class"], each["probability"]) for each in red["top"]] == [
        (name, pytest.approx(probability, abs=1e-5)) for name, probability in expected[0]
    ]
    assert broken == {
        "file": "notes.txt",
        "error": "notes.txt: empty, or in a format that is not read. Save it as PNG or JPEG",
    }
    assert app.client.post("/predict", files=files[:1]).json()["predictions"][0].keys() == {
        *("file", "class", "probability", "unknown")
    }
    assert [
        app.client.post(route, files=files[:count]).status_code
        for route, count in [("/predict?top=0", 1), ("/predict", 0)]
    ] == [422, 422]


def test_the_model_and_the_api_describe_themselves(app, root):
    model, description = app.get("/model"), app.get("/openapi.json")

    assert (model["classes"], model["revision"]) == (
        ["blue", "green", "red"],
        file_digest(root / "run/model.safetensors"),
    )
    assert description["paths"].keys() == {"/predict", "/model", "/health"}
    assert description["paths"]["/predict"]["post"]["security"] == [{"HTTPBearer": []}]
    assert app.client.get("/docs").status_code == 404, "FastAPI's own page would load scripts from outside"


def test_many_pictures_of_a_new_kind_get_a_warning_from_the_api_and_from_predict(app, root, capsys):
    drifts = [
        app.client.post("/predict", files=uploads(*each)).json()["drift"]
        for each in [("pink", 20), ("pink", 19), ("red", 20)]
    ]
    support.write_class(root / "new", support.pictures("pink", 20))

    assert "100% are like no class" in drifts[0] and drifts[1:] == [None, None]
    assert execute(["predict", str(root / "run"), str(root / "new")]) == 0
    assert "unlike those that the model was calibrated on" in capsys.readouterr().err
    assert execute(["predict", str(root / "run"), str(root / "data/train")]) == 0
    assert not capsys.readouterr().err


def test_a_request_under_way_finishes_with_the_old_model_and_the_next_gets_the_new(app, root, monkeypatch):
    old, begun, go_on = app.desk.models.current().predictor, threading.Event(), threading.Event()

    def slowly(pixels, features=old.features):
        begun.set()
        go_on.wait()
        return features(pixels)

    monkeypatch.setattr(old, "features", slowly)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(app.client.post, "/predict", files=uploads("red", 1))
        begun.wait()
        classes.rename(root / "run", "red", "scarlet")
        app.desk.models.follow()
        second = pool.submit(app.client.post, "/predict", files=uploads("red", 1))
        go_on.set()

    assert [each.result().json()["predictions"][0]["class"] for each in (first, second)] == ["red", "scarlet"]


def test_a_damaged_model_leaves_the_old_one_in_service(app, root):
    (root / "run/model.safetensors").write_bytes(b"{}")

    with pytest.raises(InputError, match="is damaged"):
        app.desk.models.follow()

    assert app.client.post("/predict", files=uploads("red", 1)).json()["predictions"][0]["class"] == "red"


def test_requests_that_wait_share_a_batch_and_go_before_the_background():
    batcher, batches, go_on = Batcher(), [], threading.Event()

    class Recorder:
        batch_size = 4

        def features(self, pixels):
            batches.append(pixels)
            go_on.wait()
            return torch.tensor(pixels)

    predictor, jobs = Recorder(), [([0], True), ([9], False), ([1], True), ([2, 3], True), ([4, 5], True)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        futures = []
        for pixels, urgent in jobs:
            futures.append(pool.submit(batcher.features, predictor, pixels, urgent=urgent))
            wait_for(lambda: len(batches) + len(batcher._requests) + len(batcher._background) == len(futures), "a job")
            wait_for(lambda: batches, "the first batch")
        go_on.set()

    assert batches == [[0], [1, 2, 3], [4, 5], [9]]
    assert [each.result().tolist() for each in futures] == [pixels for pixels, _ in jobs]


def test_a_kit_without_a_model_is_served_and_says_so(tmp_path):
    kits.create_federation(tmp_path, Address("127.0.0.1", 1), {"north": None}, "")
    client = App(tmp_path / "north").client

    assert client.get("/health").json() == {"status": "waiting for a model"}
    assert client.get("/page/state").json() == {"title": "north", "model": None}
    assert client.post("/predict", files=uploads("red", 1)).status_code == client.get("/model").status_code == 503


def test_every_route_but_health_wants_the_token(app):
    stranger = TestClient(app.guarded, "http://localhost:8700")
    routes = ["/", "/model", "/openapi.json", "/predict", "/page/state", "/page/decide", "/page/pictures/1", "/nothing"]

    for headers in (
        {},
        {"authorization": "Bearer wrong"},
        {"authorization": f"Basic {TOKEN}"},
        {"authorization": b"Bearer \xe9"},
    ):
        assert {stranger.get(route, headers=headers).status_code for route in routes} == {401}
    assert stranger.get("/health").json() == {"status": "ok"}
    assert [stranger.get(f"{route}?token={TOKEN}").status_code for route in ("/", "/model")] == [200, 401]


@pytest.mark.parametrize(
    ("host", "on_loopback", "in_public"),
    [
        *((host, 200, 200) for host in ("127.0.0.1:8700", "LOCALHOST", "[::1]:1", "lab.example.org:443")),
        *((host, 400, 400) for host in ("evil.example", "localhost.evil.example", "evil.example@localhost", "", "[")),
        ("192.0.2.7:8700", 400, 200),
    ],
)
def test_only_the_servers_own_names_may_stand_in_host(trained, host, on_loopback, in_public):
    inner = App(trained / "run").guarded.app
    clients = [TestClient(Guard(inner, TOKEN, ["Lab.example.org"], public=public)) for public in (False, True)]

    assert [each.get("/health", headers={"host": host}).status_code for each in clients] == [on_loopback, in_public]


def test_another_sites_page_is_refused_even_with_the_token(app):
    origins = ["http://127.0.0.1:8700", "http://127.0.0.1:8701", "http://evil.example", "null"]

    answers = [app.client.post("/predict", files=uploads("red", 1), headers={"origin": each}) for each in origins]

    assert [each.status_code for each in answers] == [200, 403, 403, 403]
    assert not any("access-control-allow-origin" in each.headers for each in answers)


def test_uploads_are_limited_in_bytes_files_and_pixels(app, monkeypatch):
    Image.new("1", (8001, 8000)).save(huge := io.BytesIO(), "PNG")
    assert (
        "more than 64,000,000 pixels" in app.client.post("/predict", files=[("files", ("a.png", huge.getvalue()))]).text
    )
    assert "Too many files" in app.client.post("/predict", files=[("files", ("a", b""))] * 1001).text

    monkeypatch.setattr(guard, "LARGEST_UPLOAD", 1000)
    stated = app.client.build_request("POST", "/predict", files=[("files", ("a.png", bytes(1000)))])
    unstated = app.client.post(
        "/predict", content=iter([stated.read()]), headers={"content-type": stated.headers["content-type"]}
    )
    assert app.client.send(stated).status_code == unstated.status_code == 413
    assert app.client.post("/page/undo", content=bytes(2**20 + 1)).status_code == 413


def test_no_file_outside_the_given_folders_is_served(root):
    support.write_class(root / "private", support.pictures("cyan", 1))
    (root / "inbox/link.png").symlink_to(root / "private/000.png")
    (root / "inbox/folder").symlink_to(root / "private")
    app = App(root / "run", root / "data", root / "inbox")
    listed = app.ids("inbox")
    assert len(listed) == 8 and "out of the folders: 2." in app.get("/page/state")["notes"][0]
    route = f"/page/pictures/{listed[root / 'inbox/000.png']}"
    shown = Image.open(io.BytesIO(app.client.get(route).content))
    assert shown.format == "JPEG" and np.asarray(shown).mean((0, 1)) == pytest.approx((220, 30, 220), abs=10)

    (root / "inbox/000.png").rename(root / "private/moved.png")
    (root / "inbox/000.png").symlink_to(root / "private/moved.png")

    others = [
        "/page/pictures/..%2F..%2Fprivate%2F000.png",
        f"/page/pictures/{root}/private/000.png",
        "/page/../page.css",
    ]
    assert {app.client.get(each).status_code for each in (route, *others)} == {404}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["data"], "neither a site's kit nor a run"),
        (["run", "--inbox", "nowhere"], "is not a folder"),
        (["run", "--data", "data", "--inbox", "data/train"], "must lie apart"),
        (["run", "--port", "70000"], "--port"),
    ],
)
def test_bad_arguments_are_named(trained, words, cause, capsys, monkeypatch):
    monkeypatch.chdir(trained)

    assert execute(["app", *words]) == 2 and cause in capsys.readouterr().err
