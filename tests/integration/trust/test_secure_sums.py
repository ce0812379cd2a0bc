"""Masks that cancel, and runs in which the server sees nothing but sums."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from safetensors.torch import load

from can_flower.errors import FederationError, UnsupportedError
from can_flower.messages import ANSWER, MODEL, decode
from can_flower.messages.exchange import Expected, like
from can_flower.methods.table import METHODS
from can_flower.privacy import masking
from server_app.settings.reading import load_settings
from strategies.federation import groups
from strategies.federation.totals import aggregate
from tests import support
from tests.support import grids
from tests.support.trust import CLOSED_FORM, DEPLOYED, FOUR, Sites

SECURE = "federation.secure_sums=true"
FINETUNE = (*DEPLOYED, "method.name=finetune", SECURE)
EVEN = ("federation.dirichlet=null", "training.rounds=1", "training.epochs=1")
REFUSED = {"can", "can-plus", "cfed", "fedcil", "sr-fdil", "glfc", "fedweit", "pfeddil"}


def masked_parts(parts, context=b"context"):
    keys = {site: site.encode() * 32 for site in parts}
    public = {site: X25519PrivateKey.from_private_bytes(keys[site]).public_key().public_bytes_raw() for site in parts}
    fixed = {site: masking.to_fixed_point(part, len(parts)) for site, part in parts.items()}
    for site, part in fixed.items():
        masking.add_masks(list(part.values()), site, keys[site], public, context)
    return fixed


def assert_uniform(words):
    """Each byte of a word takes its 256 values equally often: χ² has a mean of 255 and a deviation of 23."""
    for column in words.numpy().view(np.uint8).reshape(-1, 8).T:
        expected = len(column) / 256
        assert ((np.bincount(column, minlength=256) - expected) ** 2 / expected).sum() < 450


def test_the_total_is_the_plain_one_within_the_step():
    random = torch.Generator().manual_seed(0)
    size = 2 * masking.CHUNK + 5
    parts = {
        site: {"wide": torch.randn(size, generator=random).double() * 1e3, "steps": torch.tensor(number)}
        for site, number in zip("abcdefg", [3, -10, 2**50, 8, 0, 5, -5], strict=True)
    }
    total = masking.from_fixed_point(
        aggregate(masked_parts(parts).items()),
        {"wide": like(parts["a"])["wide"]._replace(dtype=torch.float64), "steps": like(parts["a"])["steps"]},
    )

    assert (total["wide"] - sum(part["wide"] for part in parts.values())).abs().max() <= 7 * 2**-29
    assert total["steps"] == 2**50 + 1


@pytest.mark.parametrize(("flags", "fits"), [([1, 1, 1], True), ([1, 1, 2], False)])
def test_a_sum_may_be_as_large_as_all_its_answers_together(flags, fits):
    layouts = {ANSWER: {"held": Expected((), torch.uint8, 0, 1)}}
    parts = {site: {f"{ANSWER}:held": torch.tensor(flag).byte()} for site, flag in zip("abc", flags, strict=True)}
    words = aggregate(masked_parts(parts).items())

    with nullcontext() if fits else pytest.raises(FederationError, match="not between 0 and 3"):
        assert groups._decoded(words, layouts, 3, ANSWER, 1)["held"] == 3


def test_masks_change_with_their_context_and_do_not_cancel_without_a_site():
    zeros = {site: {"x": torch.zeros(20_000)} for site in "abc"}
    first, second = masked_parts(zeros), masked_parts(zeros, b"another")

    assert_uniform(first["a"]["x"] - second["a"]["x"])
    assert_uniform(first["a"]["x"] + first["b"]["x"])
    with pytest.raises(AssertionError):
        assert_uniform(masking.to_fixed_point({"x": torch.randn(20_000)}, 3)["x"])


def test_a_number_beyond_the_range_is_clipped_and_both_sides_can_tell(capsys):
    """Each of four sites has 2⁶⁰ steps of 2⁻²⁸, which is 2³²."""
    assert masking.to_fixed_point({"x": torch.tensor([2.0**30])}, 4)["x"] == 2**58
    assert not masking.seems_clipped({"x": torch.tensor([2**58])}, 4) and not capsys.readouterr().err

    clipped = masking.to_fixed_point({"x": torch.tensor([1, -(2.0**40)])}, 4)

    assert clipped["x"].tolist() == [2**28, -(2**60)]
    assert masking.seems_clipped(clipped, 4) and "the range of secure sums" in capsys.readouterr().err
    with pytest.raises(ValueError, match="NaN"):
        masking.to_fixed_point({"x": torch.tensor([1, float("nan")])}, 4)


@pytest.mark.parametrize("weighting", ["images", "uniform"])
def test_a_round_gives_the_plain_mean(config, tmp_path, weighting):
    common = ("method.name=finetune", "tasks.count=1", "training.rounds=1", f"federation.weighting={weighting}")
    support.train(config, tmp_path / "plain", *common)
    results = support.train(config, tmp_path / "secure", *common, SECURE)

    plain, secure = (load(support.weights(tmp_path / name)) for name in ("plain", "secure"))
    torch.testing.assert_close(secure, plain, rtol=3e-7, atol=3e-8)
    rounds = [support.rounds(tmp_path / name)[0] for name in ("plain", "secure")]
    assert rounds[1]["examples"] == rounds[0]["examples"] == 180
    assert rounds[1]["loss"] == pytest.approx(rounds[0]["loss"], abs=1e-8)
    assert results["privacy"] == {"epsilon": None, "delta": None, "secure_sums": True}


NAMED = [("lwf",), ("target",), ("can", "method.experts=false"), ("closed-form", "model.name=patches-small")]
OTHERS = [
    pytest.param((name,), marks=pytest.mark.slow) for name in sorted(METHODS.keys() - REFUSED - {"lwf", "target"})
]


@pytest.mark.parametrize("method", [*NAMED, *OTHERS], ids=" ".join)
def test_a_method_learns_the_same_from_masked_replies(config, pretrained, tmp_path, method):
    pretrained(method[0])
    common, grid = (f"method.name={method[0]}", *method[1:], "tasks.count=2", *EVEN), grids.Recording()
    plain = support.train(config, tmp_path / "plain", *common)
    secure = support.train(config, tmp_path / "secure", *common, SECURE, grid=grid)

    assert secure["final_accuracy"] == pytest.approx(plain["final_accuracy"], abs=4)
    for request, reply in zip(grid.traffic[::2], grid.traffic[1::2], strict=True):
        if decode(request.content)[1]["exchange"] != "profile":
            tensors = [
                each for bundle in decode(reply.content)[0].bundles.values() for each in bundle.tensors().values()
            ]
            # One number in 2²³ is this small by chance.
            assert sum(int((each.abs() < 2**40).sum()) for each in tensors) <= 4
            assert not (tensors and decode(reply.content)[0].values)


def test_held_out_scores_and_calibration_are_sums_too(config, tmp_path):
    common = (*CLOSED_FORM, "data.holdout=0.3", "method.minimum_count=1")
    plain = support.train(config, tmp_path / "plain", *common, grid=Sites(tmp_path))
    secure = support.train(config, tmp_path / "secure", *common, SECURE, grid=(sites := Sites(tmp_path)))

    assert secure["evaluation"]["confusion"] == plain["evaluation"]["confusion"]
    assert [each["accuracy"] for each in secure["sites"].values()] == [None] * 3
    masked = {line["kind"] for line in sites.audit("west") if line["masked"]}
    assert masked == {"query.exchange", "query.calibrate", "evaluate"}


def test_a_lost_site_costs_one_more_attempt(config, tmp_path):
    sites = Sites(tmp_path, FOUR)
    sites.lose = lambda envelope: envelope["site"] == "east" and envelope["round"]
    support.train(config, tmp_path / "lost", *FINETUNE, "federation.sites=4", grid=sites)
    support.train(config, tmp_path / "three", *FINETUNE, grid=Sites(tmp_path))

    first, second = sites.sent("north", "train")
    assert [list(decode(each.content)[1]["masks"]["keys"]) for each, _ in (first, second)] == [FOUR, grids.SITES]
    assert support.weights(tmp_path / "lost") == support.weights(tmp_path / "three")
    words = [
        torch.cat([*map(torch.flatten, decode(each.content)[0].bundles[MODEL].tensors().values())])
        for _, each in (first, second)
    ]
    assert_uniform(words[0])
    assert_uniform(words[0] - words[1])


def test_a_sum_does_not_shrink_to_one_site(config, tmp_path):
    sites = Sites(tmp_path, ["north", "west"])
    sites.lose = lambda envelope: envelope["site"] == "west" and envelope["round"]
    with pytest.raises(FederationError, match="A secure sum needs 2 sites"):
        support.train(config, tmp_path / "run", *FINETUNE, "federation.sites=2", grid=sites)
    assert {len(decode(each.content)[1]["masks"]["keys"]) for each, _ in sites.sent("north", "train")} == {2}


def test_a_killed_run_resumes_to_the_same_weights(config, tmp_path):
    def kill(site, task, number):
        if (site, number) == ("south", 2):
            raise grids.Killed

    settings = (*FINETUNE[:3], "training.rounds=3", *FINETUNE[4:])
    support.train(config, tmp_path / "whole", *settings, grid=Sites(tmp_path))
    sites = Sites(tmp_path, north="second_attempts: false")
    sites.event = kill
    with pytest.raises(grids.Killed):
        support.train(config, tmp_path / "killed", *settings, grid=sites)
    sites.event = lambda *_: False
    support.resume(tmp_path / "killed", grid=sites)

    assert support.weights(tmp_path / "killed") == support.weights(tmp_path / "whole")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        *(([f"method.name={name}"], "experts" if name.startswith("can") else name) for name in sorted(REFUSED)),
        (["method.name=closed-form", "method.keep_shares=true"], "keep_shares"),
        (["method.name=lwf", "report.alone=true"], "report.alone"),
        (["method.name=lwf", "federation.sites=1"], "at least 2 sites"),
        (["method.name=lwf", "federation.sites=10", "federation.participation=0.1"], "at least 2 sites"),
    ],
)
def test_what_needs_single_replies_is_refused_when_it_is_read(config, overrides, cause):
    with pytest.raises(UnsupportedError, match=f"federation.secure_sums hides .*{cause}"):
        load_settings(str(config), [SECURE, *overrides])
