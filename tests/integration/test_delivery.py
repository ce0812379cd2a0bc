"""The model's way from a finished run into a site's kit, with the server's and the site's halves in one process."""

import asyncio
import json
import shutil

import pytest
import torch

from can_flower import load_model
from can_flower.errors import InputError
from can_flower.hosting.delivery import OFFER_ROUTE, Offer
from can_flower.hosting.kit import Address, Kit
from can_flower.storage.files import file_digest
from can_flower.storage.model_file import model_bytes, read_model
from client_app.hosting import receiving
from client_app.hosting.receiving import Receiver
from server_app.cli.main import execute
from server_app.editing import classes
from server_app.editing.edits import undo
from server_app.hosting import kits
from server_app.hosting.offers import Offers, offer_run
from server_app.runs.directory import RunDirectory
from server_app.runtimes.in_process import InProcessGrid
from tests import support

SETTINGS = ("method.name=closed-form", "data.source=folders", "data.path=null", "federation.sites=1", "tasks.count=1")


class Hosts:
    """A server's offers and one site's receiver. ``change`` may damage the parts on their way."""

    def __init__(self, root):
        self.run, self.images = root / "run", root / "images"
        self.server, self.site = (
            Kit.open(root / "kits/server", server=True),
            Kit.open(root / "kits/north", server=False),
        )
        self.model = self.site.path / "model.safetensors"
        self.offers = Offers(self.server)
        self.receiver = Receiver(self.site, self.site.state_folder(), self.post)
        self.change = bytes
        offer_run(self.server, self.run)

    @property
    def grid(self):
        return InProcessGrid({2: {"name": "north", "data": str(self.images), "state": str(self.site.state_folder())}})

    def post(self, route, body):
        if route != OFFER_ROUTE:
            return self.change(self.offers.part(body))
        return b"" if self.offers.digest in (None, body.seen) else self.offers.offer.model_dump_json().encode()

    def deliver(self):
        """Returns how many bytes of the model have travelled."""
        before = len(self.deliveries())
        asyncio.run(self.offers.follow())
        self.receiver.ask()
        return sum(line["fetched"] for line in self.deliveries()[before:])

    def deliveries(self):
        log = self.site.path / "audit.jsonl"
        return list(map(json.loads, log.read_text().splitlines())) if log.exists() else []


@pytest.fixture(scope="module")
def trained(config, tmp_path_factory):
    root = tmp_path_factory.mktemp("hosts")
    kits.create_federation(root / "kits", Address("127.0.0.1", 1), {"north": None}, "")
    support.write_folders(root / "images", ["red", "green", "blue"], test=2)
    support.train(config, root / "run", *SETTINGS, "data.holdout=0", grid=Hosts(root).grid)
    return root


@pytest.fixture
def hosts(trained, tmp_path):
    return Hosts(shutil.copytree(trained, tmp_path / "hosts"))


def backbone_bytes(run):
    weights = read_model(run / "model.safetensors")[1]
    return sum(each.nbytes for name, each in weights.items() if name.startswith("backbone."))


def test_the_kit_gets_the_runs_file_without_the_backbone_travelling_again(hosts, capsys):
    fetched = hosts.deliver()

    assert hosts.model.read_bytes() == support.weights(hosts.run)
    assert 0 < fetched <= len(support.weights(hosts.run)) - backbone_bytes(hosts.run)
    assert not (hosts.site.state_folder() / "networks").exists()
    assert "Received the model" in capsys.readouterr().err
    assert Offer.taken_by(hosts.site).edition.time == RunDirectory.open(hosts.run).checkpoint.history[-1].time
    hosts.deliver()
    assert len(hosts.deliveries()) == 1


def test_a_site_that_has_nothing_fetches_the_whole_file_in_parts(hosts, monkeypatch):
    shutil.rmtree(hosts.site.state_folder())
    monkeypatch.setattr(receiving, "PART_BYTES", 50_000)

    assert hosts.deliver() == len(support.weights(hosts.run))
    assert hosts.model.read_bytes() == support.weights(hosts.run)


def test_an_extend_an_edit_and_undo_each_reach_the_kit(hosts):
    hosts.deliver()
    support.write_folders(hosts.images, ["pink"], test=0)
    support.extend(hosts.run, grid=hosts.grid)
    hosts.deliver()
    assert load_model(hosts.site.path).classes == ["blue", "green", "red", "pink"]

    classes.rename(hosts.run, "pink", "rose")
    assert hosts.deliver() < backbone_bytes(hosts.run) / 10
    assert load_model(hosts.site.path).classes[3] == "rose"

    undo(hosts.run)
    hosts.deliver()
    assert load_model(hosts.site.path).classes[3] == "pink"


def test_the_model_of_an_unfinished_extend_is_not_offered(hosts, monkeypatch):
    first = support.weights(hosts.run)
    asyncio.run(hosts.offers.follow())
    support.write_folders(hosts.images, ["pink", "cyan"], test=0)
    publish = RunDirectory.publish

    def stop_at_the_last(run, task, model):
        if task == 2:
            raise KeyboardInterrupt
        publish(run, task, model)

    monkeypatch.setattr(RunDirectory, "publish", stop_at_the_last)
    with pytest.raises(KeyboardInterrupt):
        support.extend(hosts.run, "tasks.count=2", grid=hosts.grid)
    hosts.deliver()

    assert hosts.model.read_bytes() == first != support.weights(hosts.run)


def test_predict_evaluate_and_the_runs_old_names_work_on_a_kit(hosts, capsys):
    assert execute(["predict", str(hosts.site.path), str(hosts.images)]) == 2
    assert "`join` receives it" in capsys.readouterr().err
    classes.rename(hosts.run, "red", "scarlet")
    hosts.deliver()

    assert execute(["predict", str(hosts.site.path), str(hosts.images / "test/red/000.png")]) == 0
    assert ",scarlet," in capsys.readouterr().out
    assert execute(["evaluate", str(hosts.site.path), str(hosts.images), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["classes"]["scarlet"]["recall"] == 100


@pytest.mark.parametrize("change", [lambda part: part[:-1], lambda part: bytes([part[0] ^ 1]) + part[1:]])
def test_a_model_that_arrives_damaged_leaves_the_old_one_and_is_asked_for_again(hosts, change, capsys, monkeypatch):
    hosts.deliver()
    old = hosts.model.read_bytes()
    classes.rename(hosts.run, "red", "scarlet")

    hosts.change = change
    hosts.deliver()
    assert hosts.model.read_bytes() == old and "arrived damaged" in capsys.readouterr().err

    hosts.change = bytes
    monkeypatch.setattr(receiving, "SECONDS_AFTER_A_REFUSAL", 0)
    hosts.deliver()
    assert hosts.model.read_bytes() == support.weights(hosts.run)


@pytest.mark.parametrize("fault", ["checksum", "NaN"])
def test_a_file_that_fits_its_offer_is_still_checked(hosts, fault, capsys):
    path, run = hosts.run / "model.safetensors", RunDirectory.open(hosts.run)
    description, weights = read_model(path)
    not_finite = model_bytes(description, weights | {"head.bias": torch.full((3,), torch.nan)})
    path.write_bytes(not_finite if fault == "NaN" else path.read_bytes().replace(b"green", b"groan"))
    run.checkpoint.files[path.name] = file_digest(path)
    run.record_files()

    hosts.deliver()

    assert not hosts.model.exists() and fault in capsys.readouterr().err


def test_a_file_that_is_damaged_at_the_server_is_not_offered(hosts, capsys):
    path = hosts.run / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])

    hosts.deliver()
    hosts.deliver()

    assert not hosts.model.exists() and "is not the file that the run has written" in capsys.readouterr().err
    with pytest.raises(InputError, match="has no model yet"):
        Offer.taken_by(hosts.site)


def test_a_file_that_is_damaged_in_the_kit_comes_again(hosts):
    hosts.deliver()
    hosts.model.write_bytes(b"{}")

    hosts.deliver()

    assert hosts.model.read_bytes() == support.weights(hosts.run)


def test_an_offer_names_none_of_the_servers_folders(hosts, npz, config):
    shutil.rmtree(hosts.run)
    support.train(config, hosts.run, "method.name=closed-form", "tasks.count=1")

    hosts.deliver()

    assert hosts.model.exists() and str(npz.parent) not in (hosts.site.path / "model.json").read_text()
