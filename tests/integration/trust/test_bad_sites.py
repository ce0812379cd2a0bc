"""Whole runs with bad sites."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load

from can_flower.config import Settings
from can_flower.errors import InputError
from can_flower.messages import MODEL, Bundle, Payload
from can_flower.messages.training import Train
from can_flower.methods.table import METHODS
from client_app.simulation.bad_sites import tampered
from server_app.settings.reading import load_settings
from tests import support
from tests.support.grids import Hosts
from tests.support.made_up import doubles

ROBUST = "federation.defence=robust"
EVEN = ("federation.sites=4", "federation.dirichlet=null", "tasks.classes=[[red,green,blue],[pink,cyan]]")
CLOSED_FORM = (*EVEN, "method.name=closed-form", "method.descriptor=features", "method.minimum_count=2")
SWAPPED = ("bad_sites.kind=swapped", "bad_sites.names=[site-2]", "bad_sites.classes=[red,blue]")
NAMED = {"site-2": "In task 1, its classes 'blue' and 'red' look swapped."}


@pytest.mark.parametrize(
    ("kind", "weights", "examples"),
    [("inflated", [3, 0], 7000), ("flipped", [-1, 2], 7), ("scaled", [201, -99], 7), ("shifted", [2, -0.5], 7)],
)
def test_each_kind_alters_the_change_that_a_site_sends(kind, weights, examples):
    sent, trained = (Payload(bundles={MODEL: Bundle.of(doubles(w=each))}) for each in ([1, 1], [3, 0]))
    site = SimpleNamespace(settings=Settings(bad_sites={"kind": kind}), request=sent)

    reply = tampered(site, Train(settings=site.settings, model=sent.bundles[MODEL]), trained | Payload({"examples": 7}))

    assert (reply.bundles[MODEL].tensors()["w"].tolist(), reply.values["examples"]) == (weights, examples)


@pytest.mark.parametrize("shares", ["false", "true"])
def test_closed_form_ends_as_if_the_bad_site_were_absent(shares, config, tmp_path):
    common = (*CLOSED_FORM, f"method.keep_shares={shares}")
    support.train(config, tmp_path / "absent", *common, "bad_sites.kind=absent")

    for kind in ("shuffled", "flipped"):
        results = support.train(config, tmp_path / kind, *common, ROBUST, f"bad_sites.kind={kind}")

        assert list(results["suspects"]) == ["site-1"]
    absent, defended = (load(support.weights(tmp_path / name)) for name in ("absent", "flipped"))
    torch.testing.assert_close(defended, absent, rtol=0, atol=0)


def test_swapped_classes_are_kept_out_before_training_learns_them(config, tmp_path):
    results = support.train(config, tmp_path, *EVEN, "method.name=finetune", "method.minimum_count=2", ROBUST, *SWAPPED)

    assert results["suspects"] == NAMED and results["defended"] == {"site-2": {"left_out": 2, "reduced": 0}}
    assert [(line["task"], "site-2" in line["sites"]) for line in support.rounds(tmp_path)] == [
        *[(1, False)] * 2,
        *[(2, True)] * 2,
    ]


def test_a_suspect_outlives_resume_and_extend(config, tmp_path, monkeypatch, capsys):
    with support.interrupt(monkeypatch):
        support.train(config, tmp_path, *CLOSED_FORM, *SWAPPED, "report.html=true")
    assert "site-2 looks wrong in task 1: its classes 'blue' and 'red' look swapped" in capsys.readouterr().err

    assert support.resume(tmp_path)["suspects"] == NAMED
    assert support.extend(tmp_path, "tasks.classes=[[yellow]]")["suspects"] == support.results(tmp_path)["suspects"]
    assert support.results(tmp_path)["suspects"] == NAMED
    assert (
        "<bdi>site-2</bdi></b> looks wrong. In task 1, its classes &#39;blue" in (tmp_path / "report.html").read_text()
    )


def test_among_honest_sites_the_defence_changes_no_bit(config, reference, tmp_path):
    results = support.train(config, tmp_path, ROBUST)

    assert results["suspects"] == results["defended"] == support.results(reference)["suspects"] == {}
    assert support.weights(tmp_path) == support.weights(reference)


@pytest.mark.slow
def test_a_defended_run_of_can_resumes_exactly(config, tmp_path, monkeypatch):
    bad = (*EVEN, ROBUST, "bad_sites.kind=scaled", "training.epochs=1")
    whole = support.train(config, tmp_path / "whole", *bad)
    with support.interrupt(monkeypatch):
        support.train(config, tmp_path / "broken", *bad)
    resumed = support.resume(tmp_path / "broken")

    assert support.weights(tmp_path / "broken") == support.weights(tmp_path / "whole")
    assert list(whole["suspects"]) == ["site-1"] and all(resumed[key] == whole[key] for key in ("suspects", "defended"))
    assert not any("site-1" in task.values() for task in whole["experts"])


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_leaves_out_a_scaled_site_and_no_other(method, config, pretrained, tmp_path):
    pretrained(method)

    results = support.train(config, tmp_path, *EVEN, f"method.name={method}", ROBUST, "bad_sites.kind=scaled")

    assert list(results["suspects"]) == ["site-1"]
    rounds = support.rounds(tmp_path)
    assert not any("site-1" in line["sites"] for line in rounds if line["task"] == 1)
    # In later tasks fot's changes are so short that a scaled one is only shortened.
    assert sum("site-1" in line["sites"] for line in rounds) == results["defended"]["site-1"]["reduced"]


def test_noise_gets_nobody_named_but_a_scaled_site(config, tmp_path):
    pytest.importorskip("opendp")
    private = (*CLOSED_FORM, ROBUST, "privacy.epsilon=1", "method.random_features=64")

    assert support.train(config, tmp_path / "honest", *private)["suspects"] == {}
    scaled = support.train(config, tmp_path / "bad", *private, "bad_sites.kind=scaled", "bad_sites.factor=1e6")
    assert list(scaled["suspects"]) == list(scaled["defended"]) == ["site-1"]


def test_a_deployed_site_never_misbehaves(config, tmp_path, monkeypatch):
    deployed = ("data.source=folders", "data.path=null", "tasks.count=1", "method.name=closed-form")
    bad = ("bad_sites.kind=flipped", "bad_sites.names=[north]")
    with pytest.raises(InputError, match="bad_sites is for simulation"):
        support.train(config, tmp_path / "refused", *deployed, *bad, grid=Hosts(tmp_path))
    monkeypatch.setattr("strategies.federation.site_kinds.Deployed.check_settings", lambda *_: None)

    support.train(config, tmp_path / "honest", *deployed, grid=Hosts(tmp_path))
    results = support.train(config, tmp_path / "asked", *deployed, *bad, grid=Hosts(tmp_path))

    assert not results["suspects"] and support.weights(tmp_path / "asked") == support.weights(tmp_path / "honest")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("bad_sites.kind=flipped", "bad_sites.factor=2"), "factor is only for"),
        (("bad_sites.kind=swapped", "bad_sites.classes=[red,red]"), "two different names"),
    ],
)
def test_settings_that_do_not_go_together_are_refused_when_read(overrides, message, config):
    with pytest.raises(InputError, match=message):
        load_settings(str(config), [*CLOSED_FORM, *overrides], config.parent)


@pytest.mark.parametrize(
    ("override", "message"),
    [("bad_sites.names=[site-9]", "there is no site 'site-9'"), ("bad_sites.classes=[red,pink]", "no task has both")],
)
def test_a_bad_site_that_could_do_nothing_is_refused(override, message, config, tmp_path):
    with pytest.raises(InputError, match=message):
        support.train(config, tmp_path, *CLOSED_FORM, "bad_sites.kind=swapped", override)
