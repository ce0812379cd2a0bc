"""Whether a deployed site answers, and what it says if it fails, tells nothing of the values of its images."""

import errno

import numpy as np
import pytest
import torch
from PIL import Image

from can_flower.data import pictures
from can_flower.errors import FederationError, InputError, LayoutError, NotFiniteError
from can_flower.messages import ANSWER, LARGEST, Bundle, decode
from can_flower.methods.can import Expertise
from client_app import dispatch
from client_app.guard.clipping import clipped
from strategies.federation.delivery import ShortageError, open_reply
from tests import support
from tests.support.trust import CLOSED_FORM, DEPLOYED, Sites

ALONE = (*CLOSED_FORM, "federation.sites=1", "data.holdout=0", "data.calibration=0", "method.random_features=8")
PRIVATE = (*DEPLOYED[:2], *ALONE[len(DEPLOYED) :], "privacy.epsilon=1", "tasks.classes=[[red,green]]")
SECURE = "federation.secure_sums=true"


def sums_of(reply):
    return decode(reply.content)[0].bundles[ANSWER].tensors()


@pytest.mark.parametrize(("fault", "count", "word"), [("bright", 9, "read as white"), ("large", 8, "the limit")])
def test_one_image_cannot_make_a_private_run_fail(config, tmp_path, monkeypatch, capsys, fault, count, word):
    monkeypatch.setattr("can_flower.privacy.noise.discrete_gaussian", support.no_noise)
    monkeypatch.setattr(pictures, "MAXIMUM_PIXELS", 100)
    sites = Sites(tmp_path, ["north"], north="epsilon: 1")
    picture = np.full((8, 8), 5000, np.uint16) if fault == "bright" else np.zeros((11, 11), np.uint8)
    Image.fromarray(picture).save(tmp_path / "north/data/train/red/odd.png")

    support.train(config, tmp_path / "run", *PRIVATE, "data.bits=12", grid=sites)

    assert all(reply.has_content() for _, reply in sites.exchanged)
    assert sums_of(sites.again(sites.first("moments")))["counts"].tolist() == [count, 8]
    assert word in " ".join(capsys.readouterr().err.split())


def test_clipping_keeps_the_values_within_the_bits(tmp_path):
    """Of 12 bits, 1365 is a third."""
    Image.fromarray(np.tile(np.array([0, 1365, 4095, 60_000], np.uint16), (4, 1))).save(tmp_path / "deep.png")
    assert pictures.decode(tmp_path / "deep.png", 4, 12, clip=True)[0][0, :, 0].tolist() == [0, 85, 255, 255]


def test_a_network_that_cannot_run_fails_whether_or_not_the_site_has_the_class(config, tmp_path, monkeypatch):
    sites = Sites(tmp_path, ["north"])
    support.train(config, tmp_path / "run", *PRIVATE, grid=sites)
    monkeypatch.setattr("can_flower.models.descriptor.Descriptor.forward", lambda *_: 1 / 0)

    for classes in (["blue", "pink"], ["yellow", "violet"]):
        reply = sites.again(sites.first("moments"), lambda _, envelope, each=classes: envelope.update(history=[each]))
        assert reply.has_error()


@pytest.mark.parametrize("masked", [False, True])
def test_a_site_answers_however_large_the_servers_network_makes_its_sums(config, tmp_path, masked):
    sites = Sites(tmp_path, ["north", "south", "west"] if masked else ["north"])
    run = (*(each for each in ALONE if "sites" not in each), SECURE) if masked else ALONE
    support.train(config, tmp_path / "run", *run, grid=sites)

    for scale in (1e3, 1e6, 1e30):

        def magnify(payload, envelope, scale=scale):
            if weights := payload.bundles.get("describer"):
                tensors = {key: each * scale if each.ndim == 4 else each for key, each in weights.tensors().items()}
                payload.bundles["describer"] = Bundle.of(tensors)
                envelope["digests"]["describer"] = payload.bundles["describer"].digest
                payload.values["sparse"] = False

        assert sites.again(sites.first("moments"), magnify).has_content()


def test_an_answer_is_clipped_to_its_layout(capsys):
    scores = torch.tensor([0.5, 2, -1, float("nan"), LARGEST * 10], dtype=torch.float64)
    assert clipped(Expertise(classes=5), {"scores": scores})["scores"].tolist() == [0.5, 1, 0, 0, 1]
    assert "scores is not finite or is beyond its bounds" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("error", "told", "heard"),
    [
        (LayoutError("second holds 123.456"), "its answer is not as the exchange declares", FederationError),
        (NotFiniteError("123.456 is NaN"), "its answer holds NaN or infinity", NotFiniteError),
        (InputError("123.456.png"), "its images, its policy or its node config cannot be used", InputError),
        (RuntimeError("out of memory at 123.456 MB"), "it is out of memory", ShortageError),
        (OSError(errno.ENOSPC, "123.456"), "its disk is full", FederationError),
        (OSError(errno.EACCES, "123.456"), "it cannot read or write its files", FederationError),
        (IndexError("123.456"), "it has failed", FederationError),
    ],
)
def test_a_failure_leaves_as_a_fixed_text(config, tmp_path, monkeypatch, capsys, error, told, heard):
    def fail(site, request):
        raise error

    fail.exchange = dispatch.HANDLERS["describe"].exchange
    monkeypatch.setitem(dispatch.HANDLERS, "describe", fail)
    sites = Sites(tmp_path, ["north"])
    with pytest.raises((InputError, FederationError, NotFiniteError)):
        support.train(config, tmp_path / "run", *ALONE, grid=sites)

    reply = sites.exchanged[0][1]
    assert reply.error.reason == f"north: {told}. The site's own log has the details."
    assert "123.456" in capsys.readouterr().err
    with pytest.raises(heard):
        open_reply(reply)


@pytest.mark.parametrize("masks", ["true", "false"])
def test_the_server_still_sees_that_training_has_diverged(config, tmp_path, masks):
    wild = ("method.name=finetune", "training.lr=1e30", "training.clip=null", "training.batch_size=4", "data.holdout=0")
    with pytest.raises((InputError, FederationError), match="diverged"):
        support.train(
            config, tmp_path / "run", *DEPLOYED, *wild, f"federation.secure_sums={masks}", grid=Sites(tmp_path)
        )
