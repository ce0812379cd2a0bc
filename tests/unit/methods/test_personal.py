import pytest
import torch

from can_flower.messages import MODEL, Bundle, prefixed, under
from can_flower.messages.training import End, GatedPredictor, OwnPredictor
from can_flower.methods.fedweit import Adaptives, body_shapes, body_weights
from can_flower.models.committee import log_gate_weights
from client_app.learners.methods.fedweit import own_weight, sparse, transfer
from client_app.learners.methods.pfeddil import migration_loss
from strategies.methods.fedweit import masked_mean
from tests.support.bench import FIRST, SECOND, ask, images_of, learner_of, model_of, settings_of


def committee_of(learner):
    settings, task = learner.settings, learner.task
    exchange = GatedPredictor if settings.method["name"] == "pfeddil" else OwnPredictor
    request = exchange(settings=settings, tasks=len(task.history), classes=len(task.names))
    weights = ask(learner, request)
    return request.committee(weights).load(weights).eval()


def test_a_fedweit_layer_is_the_plain_one_without_task_weights():
    base, others = torch.randn(2, 3), torch.randn(4, 2, 3)

    assert (own_weight(base, torch.full((2,), 50.0), torch.zeros(2, 3)) + transfer(torch.zeros(4), others)).equal(base)


def test_a_fedweit_layer_adds_its_three_parts():
    own = own_weight(torch.tensor([[4.0]]), torch.zeros(1), sparse(torch.tensor([[1.0]]), 0.5))

    assert own + transfer(torch.tensor([2.0, -1.0]), torch.tensor([[[3.0]], [[5.0]]])) == 4 * 0.5 + 1 + 6 - 5
    assert sparse(torch.tensor([-0.5, 0.2, 0.6]), 0.5).tolist() == pytest.approx([0, 0, 0.6])


def test_a_channel_is_the_mean_of_the_sites_that_sent_it():
    total, senders = torch.tensor([[12.0], [4.0], [0.0]]), torch.tensor([2, 1, 0])

    assert masked_mean(total, senders).tolist() == [[6], [4], [0]]


def test_a_fedweit_site_withholds_three_tenths_of_the_channels_and_its_head():
    learner = learner_of("fedweit", FIRST)
    sent, name = learner.model.pack().tensors(), "backbone.stages.3.0.weight"

    reply = learner.train()

    weights, mask = reply.bundles[MODEL].tensors(), learner.round_answer()[name].bool()
    assert mask.sum() == 128 - 39  # The 0.3 quantile of 128 values lies at the position 38.1.
    assert not weights[name][~mask].any() and weights[name][mask].equal(learner.state[f"base/{name}"][mask])
    assert weights["head.weight"].equal(sent["head.weight"]) and not learner.state["0/rest/head.weight"].equal(
        sent["head.weight"]
    )


def test_fedweit_learns_its_masks_and_attention_and_predicts_each_task_under_its_own_weights():
    first = learner_of("fedweit", FIRST)
    first.train()
    adaptives = Bundle.of(
        {name: each[None] for name, each in ask(first, Adaptives(shapes=body_shapes(first.model))).items()}
    )
    states = [first.state]
    for number in (1, 2):
        second = learner_of("fedweit", state=states[-1], bundles={"adaptives": adaptives}, round=number)
        second.train()
        states.append(second.state)
    images = next(second.data.in_order()).images

    for part, moves in [("1/mask", True), ("1/attention", True), ("0/adaptive", True), ("0/mask", False)]:
        for name in body_weights(second.model):
            assert states[1][f"{part}/{name}"].equal(states[2][f"{part}/{name}"]) != moves
    own = [model_of(second.job.settings, 1).load(second._weights_of(task)).eval()(images) for task in (0, 1)]
    torch.testing.assert_close(committee_of(second)(images), torch.cat([own[0], own[1][:, 2:]], dim=1))


def test_the_gates_of_pfeddil_share_out_one():
    assert log_gate_weights(torch.tensor([[0.6, 0.2]]).logit()).exp()[0].tolist() == pytest.approx([0.75, 0.25])


def test_the_migration_gradient_is_twice_the_weighted_distances():
    weights, stored = (
        torch.tensor([3.0, 7.0], requires_grad=True),
        [{"w": torch.tensor([1.0])}, {"w": torch.tensor([4.0, 5.0])}],
    )

    migration_loss({"w": weights}, stored, torch.tensor([0.5, 0.25])).backward()

    assert weights.grad.tolist() == [2 * (0.5 * 2 - 0.25 * 1), 2 * 0.25 * 2]


def test_with_one_model_the_ensemble_is_that_model():
    first = learner_of("pfeddil", FIRST)
    first.answer(End())
    images = next(first.data.in_order()).images

    committee = committee_of(learner_of("pfeddil", FIRST, state=first.state))

    torch.testing.assert_close(committee(images).exp(), first.model.eval()(images).softmax(1))


@pytest.mark.parametrize(("gates", "slot"), [([0.9, 0.6], 0), ([0.6, 0.9], 1), ([0.3, 0.5], 1), ([0.4, 0.2], 2)])
def test_pfeddil_starts_from_and_replaces_the_best_match_that_reaches_the_threshold(gates, slot):
    sent = learner_of("pfeddil")
    models, state = [model_of(sent.job.settings, 2, seed).state_dict() for seed in (1, 2)], {}
    for index, gate in enumerate(gates):  # With no weights, a gate gives every image the same value.
        state |= prefixed(f"model/{index}/", models[index])
        state[f"gate/{index}"] = torch.cat([torch.zeros(128), torch.tensor([gate]).logit()])
    learner, name = learner_of("pfeddil", state=state), "backbone.stages.0.0.weight"
    learner.batches = list  # Without a step, the round's model is the one that it started from.

    started = learner.train().bundles[MODEL].tensors()[name]
    learner.answer(End())

    assert started.equal([*models, sent.model.state_dict()][slot][name])
    rows = [len(learner.state.get(f"model/{index}/head.bias", [])) for index in range(3)]
    assert rows == {0: [4, 2, 0], 1: [2, 4, 0], 2: [2, 2, 4]}[slot]  # Only this task's model has four classes.


def test_a_pfeddil_site_that_missed_the_first_round_matches_in_its_own_first():
    old, name = model_of(settings_of("pfeddil"), 2, seed=1).state_dict(), "backbone.stages.0.0.weight"
    state, started = prefixed("model/0/", old) | {"gate/0": torch.eye(129)[-1]}, []
    for number in (3, 4):
        learner = learner_of("pfeddil", state=state, round=number)
        learner.batches = list
        started.append(learner.train().bundles[MODEL].tensors()[name].equal(old[name]))
        state = learner.state

    assert started == [True, False]  # Later rounds start from the global model.


def test_pfeddil_matches_new_images_to_the_model_that_learnt_their_like():
    state, colours = {}, [[0, 0, 0, 0], [2, 2, 2, 2]]
    for history, labels in zip((FIRST, SECOND), colours, strict=True):
        learner = learner_of("pfeddil", history, state=state, data=images_of(labels * 4), match_threshold=1)
        learner.answer(End())
        state = learner.state

    for own, labels in enumerate(colours):
        assert learner_of("pfeddil", [*SECOND, ["e"]], state=state, data=images_of(labels, seed=50)).slot == own


@pytest.mark.parametrize(("threshold", "members"), [(0, 1), (1, 2)])
def test_pfeddil_goes_on_from_a_model_that_matches_and_else_adds_one(threshold, members):
    first = learner_of("pfeddil", FIRST)
    first.answer(End())
    second = learner_of("pfeddil", state=first.state, match_threshold=threshold)
    second.answer(End())

    committee = committee_of(learner_of("pfeddil", SECOND, state=second.state))

    assert committee.members == members and not under("task/", second.state)
    torch.testing.assert_close(committee(torch.randn(3, 3, 8, 8)).exp().sum(1), torch.ones(3))
