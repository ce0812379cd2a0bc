"""The example method of docs/architecture.md, which has no code for masks, the defence or resuming."""

import re

import pytest
import torch

from can_flower.errors import InputError
from can_flower.messages import ANSWER, decode
from server_app.runs.directory import RunDirectory
from tests import support
from tests.support import grids

EVEN = ("tasks.count=2", "federation.dirichlet=null")


@pytest.fixture(scope="module")
def example():
    page = (support.ROOT / "docs/architecture.md").read_text().partition("## Adding a method")[2]
    return re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]


@pytest.fixture(scope="module")
def method(example, tmp_path_factory):
    (path := tmp_path_factory.mktemp("example") / "mine.py").write_text(example)
    return f"method.name={path}:METHOD"


def means_of(run):
    return RunDirectory.open(run).bundles()["means"].tensors()["means"]


def class_sums(grid):
    """Return each site's last answer to the example's exchange."""
    pairs = [(decode(request.content)[1], reply) for request, reply in zip(*[iter(grid.traffic)] * 2, strict=True)]
    return {
        envelope["site"]: decode(reply.content)[0].bundles[ANSWER].tensors()
        for envelope, reply in pairs
        if envelope["exchange"] == "class_sums"
    }


def test_it_learns_and_records_its_prototypes(config, tmp_path, method):
    settings = (method, "tasks.count=2", "training.rounds=3")

    results = support.train(config, tmp_path / "on", *settings, "method.strength=3")
    support.train(config, tmp_path / "off", *settings, "method.strength=0")
    support.train(config, tmp_path / "finetune", "method.name=finetune", *settings[1:])

    assert results["prototypes"] == [3, 6]
    assert results["accuracy"][0][0] > 80 and results["final_task_id_accuracy"] > 60
    assert support.weights(tmp_path / "on") != support.weights(tmp_path / "off")
    assert support.weights(tmp_path / "off") == support.weights(tmp_path / "finetune")


def test_under_secure_sums_it_gets_the_same_means_from_masked_answers(config, tmp_path, method):
    settings, grid = (method, "tasks.count=1", "training.rounds=1", EVEN[1]), grids.Recording()

    support.train(config, tmp_path / "plain", *settings)
    support.train(config, tmp_path / "masked", *settings, "federation.secure_sums=true", grid=grid)

    torch.testing.assert_close(means_of(tmp_path / "masked"), means_of(tmp_path / "plain"), rtol=1e-4, atol=1e-5)
    counts = torch.cat([answer["counts"] for answer in class_sums(grid).values()])
    assert len(counts) == 3 * 6 and (counts.abs() > 2**40).all()  # One masked word in 2²³ is this small.


@pytest.mark.parametrize(("defence", "counted"), [("robust", "234"), ("none", "1234")])
def test_the_defence_leaves_a_bad_sites_sums_out(config, tmp_path, method, defence, counted):
    bad, grid = ("bad_sites.kind=flipped", f"federation.defence={defence}", "federation.sites=4"), grids.Recording()

    results = support.train(config, tmp_path, method, "tasks.count=1", "training.rounds=1", EVEN[1], *bad, grid=grid)

    answers = [class_sums(grid)[f"site-{number}"] for number in counted]
    expected = sum(each["sums"] for each in answers) / sum(each["counts"] for each in answers)[:, None]
    assert list(results["suspects"]) == ["site-1"]
    torch.testing.assert_close(means_of(tmp_path), expected, rtol=0, atol=0)


def test_it_resumes_exactly(config, tmp_path, monkeypatch, method):
    support.train(config, tmp_path / "whole", method, *EVEN)
    with support.interrupt(monkeypatch):
        support.train(config, tmp_path / "cut", method, *EVEN)

    support.resume(tmp_path / "cut", method)

    assert support.weights(tmp_path / "cut") == support.weights(tmp_path / "whole")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("import torch\n", "from strategies.sites import Exchange\n", "is gone.*Declare your exchanges"),
        ("    @answers(ClassSums)\n", "    def answer_sums(self): ...\n", "answer_sums is no longer.*Declare your"),
        ("    def payload(", "    def check_reply(self, reply): ...\n    def payload(", "check_reply is no longer"),
        ("    @answers(ClassSums)\n", "", r"no method that is marked @answers\(ClassSums\)"),
        ("exchanges=[ClassSums]", "exchanges=[]", "answers ClassSums, which `exchanges` lacks"),
        ('combine = "sum"', 'combine = "add"', "ClassSums needs combine"),
        ("    reveals = Reveals.FEATURE_SUMS\n", "", "ClassSums needs to say what it reveals"),
        ('name = "class_sums"', 'name = "moments"', "'moments' is taken"),
    ],
)
def test_a_file_that_does_not_declare_its_exchanges_fails_when_it_is_loaded(config, tmp_path, example, old, new, cause):
    assert old in example
    (tmp_path / "mine.py").write_text(example.replace(old, new, 1))

    with pytest.raises(InputError, match=cause):
        support.train(config, tmp_path / "run", f"method.name={tmp_path}/mine.py:METHOD")
    assert not (tmp_path / "run").exists()


def test_an_exchange_that_needs_single_answers_is_refused_with_masks_before_any_work(config, tmp_path, example):
    (tmp_path / "mine.py").write_text(example.replace('combine = "sum"', "combine = None"))

    with pytest.raises(InputError, match="secure_sums hides each site's own reply"):
        support.train(config, tmp_path / "run", f"method.name={tmp_path}/mine.py:METHOD", "federation.secure_sums=true")
