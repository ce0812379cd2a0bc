"""Every name under "Adding a method" in docs/architecture.md does what the page says."""

from statistics import fmean

import pytest
import torch
from safetensors.torch import load

from can_flower.errors import FederationError, InputError, UnsupportedError
from tests import support
from tests.support import probe

PROBE = f"method.name={probe.__file__}:METHOD"
BRIEF = ("tasks.classes=[[red,green]]", "training.rounds=1", "training.epochs=1")
SITES = ["site-1", "site-2", "site-3", "site-4"]
TASKS = [[0, ["red", "green"], [0, 1], 0, ["day"]], [1, ["red", "green", "blue"], [1, 2], 2, ["night"]]]

pytestmark = pytest.mark.xdist_group("documented names")


@pytest.fixture(scope="module", params=["model.frozen=false", "model.frozen=true"])
def probed(request, config, tmp_path_factory):
    """The probe's run. Its second task is an extension, so whatever reaches that has been on disk."""
    root = tmp_path_factory.mktemp("probed")
    for domain, names in {"day": ["red", "green"], "night": ["green", "blue"]}.items():
        for name in names:
            support.write_class(root / "data" / domain / name, support.pictures(name, 21, seed=len(domain)))
    data = (f"data.path={root / 'data'}", "data.domains=true", "data.test_share=0")
    federation = ("federation.sites=4", "federation.participation=0.75", "federation.dirichlet=null")
    options = ("seed=7", "method.bias=0.25", "method.steps=3", "method.pull=0.5", request.param)
    first = ("tasks.domains=[day]", "tasks.classes=[[red,green]]")
    support.train(config, root / "run", PROBE, *data, *federation, *options, *first)
    support.extend(root / "run", PROBE, "tasks.domains=[night]", "tasks.classes=[[green,blue]]")
    return root / "run"


def test_before_a_task_the_strategy_has_its_state_and_can_ask_some_sites(probed):
    same = {"seed": 7, "sites": SITES, "doubled": {"site-2": [0, 2], "site-3": [0, 2]}}

    assert support.results(probed)["before"] == [
        same | {"task": TASKS[0], "begun": 1, "outputs": 2},
        same | {"task": TASKS[1], "begun": 2, "outputs": 3},
    ]


def test_the_strategy_chooses_the_sites_and_drops_a_reply(probed):
    combined = [list(updates) for task in support.results(probed)["rounds"] for updates in task]

    assert combined == [line["sites"] for line in support.rounds(probed)] == [["site-1", "site-3"]] * 4


def test_an_update_has_what_the_learners_hooks_made(probed):
    results = support.results(probed)

    for rounds, answers in zip(results["rounds"], results["after"], strict=True):
        for site, update in rounds[-1].items():
            assert len(update["sent"]["losses"]) == 3
            assert update["loss"] == pytest.approx(fmean(update["sent"]["losses"]), abs=1e-5)
            assert update["examples"] == len(answers[site]["labels"])
            assert update["whole"] and update["head"] == pytest.approx(update["sent"]["head"])


def test_what_combine_returns_is_the_global_model(probed):
    first, second = (updates["site-1"]["sent"]["bias"] for updates in support.results(probed)["rounds"][0])

    assert (first, second) == ([0, 0], [0.25, 0.25])
    assert load(support.weights(probed))["head.bias"].tolist() == [0.25] * 3


def test_the_companion_is_trained_averaged_and_carried_into_the_next_task(probed):
    expected = 0
    for updates in [updates for task in support.results(probed)["rounds"] for updates in task]:
        sent, examples = ([update[key] for update in updates.values()] for key in ("sent", "examples"))
        assert [each["companion before"] for each in sent] == pytest.approx([expected] * 2, rel=1e-5)
        assert all(each["companion after"] != each["companion before"] for each in sent)
        expected = fmean([each["companion after"] for each in sent], examples)


def test_after_a_task_every_site_answers_from_its_images_its_state_and_the_models(probed):
    results = support.results(probed)

    for index, answers in zip((0, 1), results["after"], strict=True):
        assert [answers[site]["task"] for site in SITES] == [TASKS[index]] * 4
        assert sorted(label for site in SITES for label in answers[site]["labels"]) == sorted(TASKS[index][2] * 21)
        assert [answers[site]["rounds"] for site in SITES] == [2 * (index + 1), 0] * 2
        assert [answers[site]["backbone"] for site in SITES] == pytest.approx([results["backbone"][index]] * 4)
    assert [answer["teacher"] for answer in results["after"][1].values()] == [{"outputs": 2, "trains": False}] * 4


def test_only_a_required_exchange_needs_answers(config, tmp_path):
    method = f"method.name={probe.__name__}:MUMBLING"

    assert support.train(config, tmp_path / "optional", method, *BRIEF)["answers"] == [{}]
    with pytest.raises(FederationError, match="mumble is missing or not expected"):
        support.train(config, tmp_path / "required", method, *BRIEF, "method.required=true")


def test_a_strategy_alone_has_sites_that_fine_tune(config, tmp_path):
    results = support.train(config, tmp_path / "own", f"method.name={probe.__file__}:SERVER_HALF", *BRIEF)
    support.train(config, tmp_path / "finetune", "method.name=finetune", *BRIEF)

    assert results["signed"] == [0]
    torch.testing.assert_close(*(load(support.weights(tmp_path / name)) for name in ("own", "finetune")))


def test_a_learner_alone_has_a_server_that_averages(config, tmp_path):
    support.train(config, tmp_path, f"method.name={probe.__file__}:SITE_HALF", *BRIEF)

    assert [(line["loss"], line["examples"]) for line in support.rounds(tmp_path)] == [(7, 60)]


def test_a_method_can_refuse_the_settings(config, tmp_path):
    with pytest.raises(UnsupportedError, match="the probe refuses this seed"):
        support.train(config, tmp_path, PROBE, "seed=13")


@pytest.mark.parametrize(("key", "value"), [("steps", 0), ("steps", 1.5), ("bias", 0), ("rare_share", 2), ("pull", -1)])
def test_the_option_types_refuse_what_they_did(config, tmp_path, key, value):
    with pytest.raises(InputError, match=f"method.{key}: Input should be"):
        support.train(config, tmp_path, PROBE, f"method.{key}={value}")
