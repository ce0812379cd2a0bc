import torch

from can_flower.messages import MODEL
from tests.support import image_set
from tests.support.made_up import doubles, filled, reply, run_round, strategy_among

HISTORY = [["a", "b"], ["c"], ["d"]]


def can(answer, **options):
    overrides = {f"method.{key}": value for key, value in {"buffer_size": 20, **options}.items()}
    strategy = strategy_among(["north", "south"], HISTORY, answer, **overrides, **{"training.rounds": 1})
    pool = image_set(torch.zeros(90, 8, 8, 3, dtype=torch.uint8), torch.arange(90) % 3)
    strategy.state.bundles |= {"pool": pool.pack(), "teacher": strategy.model.pack()}
    return strategy


def buffer_counts(strategy, site):
    return strategy.payload(site).bundles["buffer"].tensors()["labels"].bincount().tolist()


def test_each_site_gets_a_buffer_fitted_to_what_it_forgets():
    def answer(site, exchange, request):
        assert request.bundles["buffer"].tensors()["labels"].bincount().tolist() == [5, 5, 10]
        return doubles(weights={"north": [3, 1], "south": [1, 4]}[site])

    strategy = can(answer)
    strategy.before_task()

    # 20 × 3/4 and 20 × 1/4; 20 × 1/5 and 20 × 4/5. The first task's share is split between its two classes.
    assert strategy.state.values["records"]["budgets"][2] == {"north": [15, 5], "south": [4, 16]}
    assert buffer_counts(strategy, "north") == [8, 7, 5]
    assert buffer_counts(strategy, "south") == [2, 2, 16]
    assert buffer_counts(strategy, "latecomer") == [5, 5, 10]


def test_a_site_with_nonsense_weights_gets_the_even_buffer(capsys):
    strategy = can(lambda site, *_: doubles(weights={"north": [1, 2, 3], "south": [-1, 1]}[site]))
    strategy.before_task()

    assert strategy.state.values["records"]["budgets"][2] == {"north": [10, 10], "south": [10, 10]}
    said = capsys.readouterr().err
    assert "north: weights has the shape (3,), not (2,)" in said and "south: weights holds -1" in said


def test_the_expert_is_the_best_sites_own_model_before_averaging():
    def answer(site, exchange, request):
        assert request.bundles[MODEL].tensors()["head.bias"][0] == {"north": 1, "south": 3}[site]
        return doubles(scores={"north": [0.9, 0.2, 0.5, 0], "south": [0.6, 0.7, 0.5, 0]}[site])

    strategy = can(answer, adaptive_budgets=False)
    strategy.before_task()
    run_round(strategy, 1, [reply("north", filled(strategy, 1)), reply("south", filled(strategy, 3))])

    experts = strategy.choose_experts()

    assert strategy.state.values["records"]["experts"][2] == {"a": "north", "b": "south", "c": "north", "d": None}
    assert [expert and expert.head.bias[0].item() for expert in experts] == [1, 3, 1, None]
    assert set(strategy.state.bundles) == {"pool", "teacher"}


def test_with_both_parts_off_no_site_is_asked_anything():
    asked = []
    strategy = can(lambda *request: asked.append(request), adaptive_budgets=False, experts=False)
    strategy.before_task()
    run_round(strategy, 1, [reply("north", filled(strategy, 1))])

    assert strategy.choose_experts() == [None] * 4
    assert buffer_counts(strategy, "north") == [5, 5, 10]
    assert not asked
