import pytest
import torch
from torch.nn import functional

from can_flower.errors import InputError
from can_flower.messages import Bundle, Payload
from can_flower.messages.training import End, Update
from can_flower.methods import glfc
from can_flower.methods.sr_fdil import discriminator
from can_flower.methods.table import METHODS
from client_app.learners.methods.glfc import compensation_weights, herd
from client_app.learners.methods.re_fed import importance, pull_strength
from client_app.learners.methods.sr_fdil import fused_scores, local_scores
from tests.support.bench import FIRST, SECOND, images_of, learner_of, settings_of
from tests.support.made_up import strategy_among

CACHED = ["cache", "re-fed", "sr-fdil", "glfc"]


@pytest.mark.parametrize("method", CACHED)
def test_a_site_keeps_its_own_images_within_the_budget_and_trains_on_them(method):
    state, seen, judge = {}, [], {"discriminator": Bundle.of(discriminator().state_dict())}
    for history in (FIRST, SECOND):
        learner = learner_of(method, history, state=state, bundles=judge, buffer_size=5)
        kept = 4 if method == "glfc" else 5  # It gives two or four classes equal shares.
        assert learner.train().values["examples"] == (8 + kept if state else 8)
        assert learner.answer(End()) is None
        state, seen = learner.state, seen + learner.job.data.pixels.tolist()

        assert len(state["memory/labels"]) == kept
        assert all(image in seen for image in state["memory/pixels"].tolist())
    assert "STORES REAL IMAGES" in METHODS[method].needs


@pytest.mark.parametrize("method", [*CACHED, "fedcil"])
def test_cross_entropy_over_the_new_classes_alone_is_refused_where_old_ones_are_in_the_batch(method):
    with pytest.raises(InputError, match=r"method\.cross_entropy: Input should be 'all', not 'new'"):
        settings_of(method, cross_entropy="new")


def test_the_cache_is_uniform_over_all_that_the_site_has_seen():
    state = {}
    for seed, (history, count) in enumerate([(FIRST, 1500), (SECOND, 500)]):
        learner = learner_of("cache", history, state=state, data=images_of([2 * seed]).subset([0] * count))
        learner.job.random.manual_seed(seed)
        learner.answer(End())
        state = learner.state

    # Three quarters of 300 are 225, with a deviation of 7.
    assert len(state["memory/labels"]) == 300
    assert 200 < (state["memory/labels"] == 0).sum() < 250


def test_re_fed_pulls_by_its_balance_and_weighs_early_passes_more():
    assert pull_strength(0.5) == 0.5 and pull_strength(0.999) < 0.001
    assert importance([torch.tensor([4.0, 0.0]), torch.tensor([0.0, 4.0])]).tolist() == [4, 2]


def test_re_fed_has_each_images_own_gradient():
    learner = learner_of("re-fed", FIRST)
    model, (images, labels) = learner.model.eval(), next(learner.data.in_order())
    each = [
        torch.autograd.grad(functional.cross_entropy(model(images[[row]]), labels[[row]]), [*model.parameters()])
        for row in range(8)
    ]

    norms, mean = learner.gradients({name: weight.detach() for name, weight in model.named_parameters()})

    torch.testing.assert_close(norms, torch.stack([sum(part.square().sum() for part in parts) for parts in each]))
    torch.testing.assert_close(mean["head.bias"], sum(parts[-1] for parts in each) / 8)


def test_sr_fdil_scores_an_image_at_its_prototype_one():
    features = torch.tensor([[1.0, 0.0], [0.0, 1.0], [2.0, 2.0], [5.0, 0.0]])

    assert local_scores(features, torch.tensor([0, 0, 0, 1])).tolist() == pytest.approx([0.5**0.5, 0.5**0.5, 1, 1])


@pytest.mark.parametrize(("share", "expected"), [(1, [0, 0.5, 1]), (0, [1, 0, 0.25]), (0.5, [0.5, 0.25, 0.625])])
def test_sr_fdil_fuses_the_stretched_scores(share, expected):
    fused = fused_scores(torch.tensor([0.2, 0.4, 0.6]), torch.tensor([0.9, 0.1, 0.3]), share)

    assert fused.tolist() == pytest.approx(expected)


def test_sr_fdil_chooses_sites_in_proportion_to_their_scores():
    settings = {"method.name": "sr-fdil", "federation.participation": 0.5}
    strategy = strategy_among(
        ["north", "south"],
        SECOND,
        lambda site, *_: {"score": torch.tensor(0.6 if site == "north" else 0.2)},
        **settings,
    )
    strategy.state.bundles["discriminator"] = Bundle.of(discriminator().state_dict())
    strategy.before_task()
    chosen = []
    for strategy.round in range(1000):
        chosen += strategy.choose_sites()

    assert len(chosen) == 1000 and 700 < chosen.count("north") < 800  # 750, with a deviation of 14.


def test_glfc_weights_average_one_within_each_group():
    logits = torch.tensor([[0.9], [0.7], [0.5], [0.5]]).logit()

    # The gaps are 0.1 and 0.3 in one group, and 0.5 twice in the other.
    weights = compensation_weights(logits, torch.zeros(4, dtype=torch.long), torch.tensor([True, True, False, False]))

    assert weights.tolist() == pytest.approx([0.5, 1.5, 1, 1])


def test_herding_starts_at_the_centre_and_then_balances():
    angles = torch.tensor([-40.0, 5.0, 45.0, -15.0]).deg2rad()

    assert herd(torch.stack([angles.cos(), angles.sin()], dim=1), 3) == [1, 3, 2]


def test_glfc_recovers_the_label_and_comes_near_the_image():
    torch.manual_seed(0)
    network, image = glfc.encoder(8, 5), torch.randn(3, 8, 8)
    gradients = [glfc.gradient_of(network, image, torch.tensor(label)) for label in range(5)]

    rebuilt = glfc.rebuild(network, max(gradients, key=torch.norm), 8, steps=15, kept=2)

    assert [glfc.label_of(network, each) for each in gradients] == [0, 1, 2, 3, 4]
    assert len(rebuilt) == 2 and functional.cosine_similarity(rebuilt[-1].flatten(), image.flatten(), dim=0) > 0.8
    assert "REBUILDS REAL IMAGES" in METHODS["glfc"].leaves_a_site


def test_glfc_makes_the_best_rounds_model_the_teacher():
    strategy = strategy_among(["north"], FIRST, lambda *_: {}, **{"method.name": "glfc"})
    strategy.state = Payload(
        {"best_score": 0}, {"monitor": Bundle.of({"images": torch.zeros(1, 3, 8, 8), "labels": torch.tensor([1])})}
    )
    for bias in ([99.0, 0.0], [0.0, 99.0], [98.0, 0.0]):
        strategy.combine({"north": Update(strategy.model.state_dict() | {"head.bias": torch.tensor(bias)}, 1, 0)})

    strategy.after_task()

    assert strategy.state.bundles["teacher"].tensors()["head.bias"].tolist() == [0, 99]
    assert list(strategy.state.bundles) == ["teacher"]  # The rebuilt images are gone.
