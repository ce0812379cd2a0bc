"""The rules of docs/architecture.md that import-linter cannot check."""

from collections import Counter

import pytest
from safetensors.torch import load

from can_flower.messages import ANSWER, COMPANION, MODEL, Bundle, Payload, decode, size_of
from can_flower.methods.can import Expertise
from can_flower.methods.sr_fdil import Gan
from can_flower.methods.table import METHODS
from client_app.guard import outbound
from client_app.learners.base import Learner
from strategies.continual import ContinualStrategy
from strategies.federation import delivery
from tests import support
from tests.support.grids import Recording
from tests.support.made_up import doubles, strategy_among

BRIEF = ("tasks.classes=[[red,green],[blue,pink]]", "training.epochs=1")


@pytest.mark.parametrize("name", METHODS)
def test_a_method_has_one_level_of_inheritance(name):
    halves = {METHODS[name].strategy_class: ContinualStrategy, METHODS[name].learner_class: Learner}

    assert all(half is base or half.__bases__ == (base,) for half, base in halves.items())


def test_every_file_of_a_method_has_the_name_of_one():
    files = [path for path in support.ROOT.glob("[cs]*/**/methods/*.py") if path.stem not in ("__init__", "table")]

    counts = Counter(path.stem.replace("_", "-") for path in files)

    assert counts["lander"] == max(counts.values()) == 3 and counts.keys() <= METHODS.keys()


@pytest.mark.parametrize("method", ["can-plus", "fedcil"])
def test_each_reply_passes_the_gate_and_is_decoded_once(method, config, tmp_path, monkeypatch):
    left, opened, unpacked, grid = [], [], [], Recording()

    def noting(function, notes, note):
        def noted(*arguments):
            notes.append(note(*arguments))
            return function(*arguments)

        return noted

    def decoding(content):
        opened.append(decode(content))
        return opened[-1]

    monkeypatch.setattr(outbound, "reply", noting(outbound.reply, left, lambda site, kind, payload: payload))
    monkeypatch.setattr(delivery, "decode", decoding)
    monkeypatch.setattr(Bundle, "tensors", noting(Bundle.tensors, unpacked, lambda bundle: bundle))

    support.train(config, tmp_path, f"method.name={method}", *BRIEF, grid=grid)

    assert len(left) == len(opened) == len(grid.traffic) // 2
    received = {id(bundle): name for payload, _ in opened for name, bundle in payload.bundles.items()}
    assert set(received.values()) - {COMPANION} == {MODEL, ANSWER}
    assert Counter(id(bundle) for bundle in unpacked if id(bundle) in received) == dict.fromkeys(received, 1)


def test_the_parts_of_a_sum_are_not_to_be_had():
    strategy = strategy_among(
        ["north", "south"], [["a"]], lambda site, *_: doubles(weight=[len(site), site < "o"]), declaring=[Gan]
    )
    request = Gan(discriminator=Bundle.of(doubles(weight=[0, 0])))

    assert strategy.sites.total(request)["weight"].tolist() == [5, 0.5]
    with pytest.raises(AssertionError, match="only the mean"):
        strategy.sites.each(request)


def test_a_site_checks_its_answer_by_the_declaration_before_it_leaves():
    with pytest.raises(ValueError, match="scores holds 2, which is not between 0 and 1"):
        Expertise(classes=1).reply(doubles(scores=[2]))
    with pytest.raises(ValueError, match="scores is missing"):
        Expertise(classes=1).read(Payload())


@pytest.mark.parametrize("method", ["finetune", "lwf"])
def test_a_frozen_backbone_travels_once(method, config, tmp_path):
    grid = Recording()
    support.train(config, tmp_path, f"method.name={method}", "model.frozen=true", *BRIEF, grid=grid)
    backbone = sum(each.nbytes for name, each in load(support.weights(tmp_path)).items() if "backbone" in name)

    down, up = (sum(size_of(each.content) for each in grid.traffic[way::2]) / backbone for way in (0, 1))

    # Three sites get it once for the model, and once for a teacher. In four rounds each, it would be 12 each way.
    assert int(down) == (6 if method == "lwf" else 3) and up < 0.2
