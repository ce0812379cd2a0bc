import itertools
import math

import pytest
import torch
from flwr.app import ConfigRecord
from flwr.serverapp.strategy import Strategy

from can_flower.messages import MODEL, decode, from_arrays, to_arrays
from strategies.federation.attempt import DivergedError, QuorumError
from strategies.federation.roster import quorum_size
from tests.support.made_up import failure, filled, reply, run_round, strategy_among


def finetune(**overrides):
    return strategy_among(["b", "a", "c"], [["cat", "dog"]], **{"method.name": "finetune"}, **overrides)


def aggregate(strategy, replies):
    return run_round(strategy, 1, replies)


def through_flowers_interface(strategy, order):
    """Deliver a round's messages by hand, and give their replies to the strategy in this order."""
    grid, model = strategy.sites.roster.delivery.grid, to_arrays({MODEL: strategy.model.pack()})
    replies = grid.send_and_receive(strategy.configure_train(1, model, ConfigRecord(), grid))
    arrays, figures = strategy.aggregate_train(1, [replies[place] for place in order])
    return from_arrays(arrays)[MODEL].tensors(), figures


def test_each_site_is_sent_the_model():
    strategy = finetune()
    model = strategy.model.pack()

    messages = strategy.configure_train(
        7, to_arrays({MODEL: model}), ConfigRecord(), strategy.sites.roster.delivery.grid
    )

    assert isinstance(strategy, Strategy)
    sent = [(message.metadata.dst_node_id, *decode(message.content)) for message in messages]
    assert [(node, envelope["site"], envelope["round"]) for node, _, envelope in sent] == [
        (3, "a", 7),
        (2, "b", 7),
        (4, "c", 7),
    ]
    assert all(payload.bundles == {MODEL: model} for _, payload, _ in sent)


def test_flowers_interface_drops_a_reply_and_needs_the_quorum_as_a_run_does(capsys):
    strategy = finetune()
    good = [reply("a", filled(strategy, 2), 1), reply("c", filled(strategy, 6), 3)]
    strategy.made_up_replies = dict([*good, failure("b", "no power")])

    weights, figures = through_flowers_interface(strategy, [2, 1, 0])

    assert weights["head.bias"].tolist() == [5, 5] and figures["examples"] == 4
    assert "Dropped the reply of b: no power" in capsys.readouterr().err
    with pytest.raises(QuorumError, match="1 sites gave a usable reply"):
        through_flowers_interface(strategy, [0])


@pytest.mark.parametrize(("weighting", "mean", "whole"), [("images", 6.25, 6), ("uniform", 4.5, 4)])
def test_the_mean_keeps_every_type_and_shape(weighting, mean, whole):
    # By images: (10 × 1 + 30 × 8) / 40. Uniform: 4.5, which rounds to the even 4.
    strategy = finetune(**{"federation.weighting": weighting})

    weights, figures = aggregate(
        strategy, [reply("a", filled(strategy, 1), 10, loss=2.0), reply("b", filled(strategy, 8), 30, loss=6.0)]
    )

    for name, like in strategy.model.state_dict().items():
        expected = torch.full_like(like, mean if like.is_floating_point() else whole)
        torch.testing.assert_close(weights[name], expected)
    assert weights["backbone.stages.0.1.num_batches_tracked"].dtype == torch.int64
    assert dict(figures) == {"loss": 5, "examples": 40}


def test_the_order_of_arrival_changes_no_bit():
    strategy = finetune()
    values = [("a", 3e8), ("b", 3), ("c", -3e8)]
    strategy.made_up_replies = dict(reply(site, filled(strategy, value)) for site, value in values)

    orders = itertools.permutations(range(3))
    means = {through_flowers_interface(strategy, order)[0]["head.bias"][0].item() for order in orders}

    assert len(means) == 1


@pytest.mark.parametrize(
    ("change", "values", "cause"),
    [
        ({"head.bias": torch.tensor([0, math.nan])}, {}, "head.bias holds NaN"),
        ({"head.bias": torch.tensor([-math.inf, 0])}, {}, "head.bias holds NaN or infinity"),
        ({"head.bias": torch.zeros(3)}, {}, "head.bias has the shape (3,), not (2,)"),
        ({"extra": torch.zeros(1)}, {}, "extra is missing or not expected"),
        ({}, {"examples": 0}, "examples: Input should be greater than 0"),
        ({"head.bias": torch.zeros(2, dtype=torch.int8)}, {}, "head.bias has the type torch.int8, not a floating one"),
        ({"head.bias": torch.full((2,), 1e300, dtype=torch.float64)}, {}, "head.bias holds 1e+300, which is not"),
        ({}, {"examples": 10**400}, "examples: Input should be less than or equal to"),
        ({}, {"loss": 10**400}, "loss: Input should be"),
        ({}, {"loss": math.nan}, "its loss is NaN or infinity"),
    ],
)
def test_a_bad_reply_is_dropped_and_named(capsys, change, values, cause):
    strategy = finetune()
    good = [reply("a", filled(strategy, 2)), reply("c", filled(strategy, 4))]

    weights, _ = aggregate(strategy, [*good, reply("b", filled(strategy, 100) | change, **values)])

    assert weights["head.bias"].tolist() == [3, 3]
    assert strategy.accepted == ["a", "c"]
    assert f"Dropped the reply of b: {cause}" in capsys.readouterr().err


def test_a_round_below_the_quorum_fails_with_the_sites_errors():
    strategy = finetune()

    with pytest.raises(QuorumError, match=r"quorum is 2\.\n  b: out of memory\n  c: no power"):
        aggregate(
            strategy, [failure("c", "c: no power"), reply("a", filled(strategy, 1)), failure("b", "out of memory")]
        )


def test_the_quorum_rounds_up_but_not_for_floating_point_noise():
    assert [quorum_size(0.5, 3), quorum_size(0.07, 100), quorum_size(0.01, 2)] == [2, 7, 1]


def test_a_missed_quorum_says_whether_numbers_were_not_finite():
    strategy = finetune()
    diverged = [reply(site, filled(strategy, 1), loss=math.inf) for site in "ab"]

    with pytest.raises(DivergedError):
        aggregate(strategy, diverged)
    with pytest.raises(QuorumError) as other:
        aggregate(strategy, [failure(site, "it says: NaN or infinity") for site in "ab"])
    assert type(other.value) is QuorumError
