import math

import pytest
import torch
from torch import nn

from can_flower.data.images import ImageSet
from can_flower.data.public import public_images
from can_flower.errors import InputError
from can_flower.messages import MODEL, Bundle, under
from can_flower.messages.training import End, Update
from can_flower.methods.cfed import ReviewOptions, review_loss
from can_flower.methods.fot import InputSketch, extend_basis, input_rows, project_out
from can_flower.replay.losses import soft_cross_entropy
from client_app.learners.methods.ewc import merge_fisher, penalty
from strategies.methods.cfed import reviewer_count
from strategies.methods.fot import pieces
from tests import support
from tests.support.bench import FIRST, SECOND, ask, images_of, learner_of
from tests.support.made_up import doubles, filled, strategy_among


def test_lwf_has_no_gradient_where_the_old_logits_are_the_teachers():
    logits = torch.tensor([[1.0, -2.0, 5.0]], requires_grad=True)

    soft_cross_entropy(logits, torch.tensor([[1.0, -2.0]]), 2).backward()

    assert logits.grad.abs().max() < 1e-7


def test_ewc_penalty_is_half_the_fisher_weighted_square_and_spares_new_rows():
    weights = torch.tensor([3.0, 1.0, 9.0], requires_grad=True)

    value = penalty({"w": weights}, {"w": torch.tensor([1.0, 1.0])}, {"w": torch.tensor([0.5, 2.0])})
    value.backward()

    assert (value.item(), weights.grad.tolist()) == (1, [1, 0, 0])  # ½·0.5·2², and 0.5·2.


def test_ewc_merges_by_the_share_of_old_classes():
    assert merge_fisher(torch.tensor([4.0]), torch.tensor([8.0, 2.0]), 0.75).tolist() == [5, 2]


def test_ewc_pulls_the_model_that_is_trained_and_its_fisher_stays_within_the_limit():
    first = learner_of("ewc", FIRST)
    before = first.model.pack()
    first.answer(End())
    gradients = []
    for weight in (0, 1000):
        second = learner_of("ewc", state=first.state, penalty_weight=weight)
        second.model.head.bias.data += 0.5
        second.loss(next(second.batches())).backward()
        gradients.append(second.model.head.bias.grad)
    second.answer(End())

    assert first.model.pack() == before  # The estimate moves no BatchNorm statistic.
    expected = torch.cat([1000 * first.state["fisher/head.bias"] * 0.5, torch.zeros(2)])
    assert expected.any()
    torch.testing.assert_close(gradients[1] - gradients[0], expected)
    assert second.state["fisher/head.bias"].shape == (4,)
    assert all(0 <= each.min() <= each.max() <= 1e-4 for each in under("fisher/", second.state).values())


def test_fot_takes_the_fewest_directions_that_reach_the_threshold():
    gram, empty = torch.diag(torch.tensor([1.0, 6.0, 3.0])), torch.empty(3, 0)

    # The shares are 0.6, 0.9 and 1. With ρ = 1, ε' is ε; with ρ = 0.2, it is (0.2 − 0.13)/0.2 = 0.35.
    assert extend_basis(empty, gram, 1, 0.87).abs().tolist() == [[0, 0], [1, 0], [0, 1]]
    assert extend_basis(empty, gram, 0.2, 0.87).shape == extend_basis(empty, gram, 0.01, 0.87).shape == (3, 1)


def test_fot_keeps_its_basis_orthonormal_and_the_update_outside_it():
    torch.manual_seed(0)
    basis = torch.empty(6, 0)
    for _ in range(2):
        sketch = project_out(torch.randn(9, 6), basis).T
        basis = extend_basis(basis, sketch @ sketch.T, 1, 0.5)

    torch.testing.assert_close(basis.T @ basis, torch.eye(basis.shape[1]))
    assert 1 < basis.shape[1] < 6 and (project_out(torch.randn(4, 6), basis) @ basis).abs().max() < 1e-5


def test_fot_sees_a_convolution_as_a_matrix_on_patches():
    layer, images = nn.Conv2d(2, 5, 3, 2, 1, bias=False), torch.randn(3, 2, 6, 6)

    torch.testing.assert_close(
        input_rows(layer, images) @ layer.weight.flatten(1).T, layer(images).movedim(1, 3).flatten(0, 2)
    )


def test_a_round_of_fot_changes_no_output_for_inputs_in_the_span_and_no_batch_norm():
    strategy = strategy_among(["north"], SECOND, **{"method.name": "fot"})
    name, before = "backbone.stages.0.0.weight", strategy.model.pack().tensors()
    strategy.state.bundles["bases"] = Bundle.of({name: torch.eye(27)[:, :5]})

    after = strategy.combine({"north": Update(filled(strategy, 1), 1, 0)})

    torch.testing.assert_close(after[name].flatten(1)[:, :5], before[name].flatten(1)[:, :5])
    torch.testing.assert_close(after[name].flatten(1)[:, 5:], torch.ones(16, 22))
    assert not after["backbone.stages.0.1.bias"].any() and (after["head.bias"] == 1).all()


def test_a_site_of_fot_trains_no_batch_norm_after_the_first_task():
    learner = learner_of("fot")
    before, after = learner.model.pack().tensors(), learner.train().bundles[MODEL].tensors()

    moved = {name for name in before if not before[name].equal(after[name])}
    assert moved == {"head.weight", "head.bias", *(f"backbone.stages.{stage}.0.weight" for stage in range(4))}


def test_a_sketch_of_fot_has_the_energy_of_each_layers_inputs_outside_its_basis():
    pixels = torch.tensor([[2, 1, 2], [4, 0, 3]]).repeat_interleave(1024, dim=0)[:, None, None]
    data = ImageSet.of(pixels.byte(), torch.zeros(2048).long(), torch.ones(3), torch.zeros(3), support.CPU)
    bases = {"backbone.0.weight": torch.eye(3, 1), "backbone.2.weight": torch.empty(1, 0)}
    learner = learner_of("fot", data=data)
    learner.model.backbone = nn.Sequential(nn.Conv2d(3, 1, 1, bias=False), nn.BatchNorm2d(1), nn.Conv2d(1, 1, 1))
    nn.init.ones_(learner.model.backbone[0].weight)
    learner.model.backbone[1].running_var.fill_(4)

    answer = ask(
        learner, InputSketch(shapes={name: (len(bases[name]), 4000) for name in bases}, bases=Bundle.of(bases))
    )

    # S·Sᵀ is X*·X*ᵀ times the number of columns, with a deviation of at most 3%.
    first, second = (each @ each.T / 4000 / 1024 for each in map(answer.get, bases))
    # Outside the first axis, the inputs are (0, 1, 2) and (0, 0, 3): 14 of their energy of 34.
    torch.testing.assert_close(first, torch.tensor([[0.0, 0, 0], [0, 1, 2], [0, 2, 13]]), rtol=0.1, atol=0)
    # The next layer gets the sums 5 and 7, halved by the statistics that BatchNorm remembers.
    assert second.item() == pytest.approx(2.5**2 + 3.5**2, rel=0.1)
    assert answer["examples"] == 2048
    assert [answer[f"outside/{name}"].item() / 2048 for name in bases] == pytest.approx([math.sqrt(14 / 34), 1])


def test_fot_sums_the_sketches_and_weighs_the_ratios_by_the_sites_images():
    name = "backbone.stages.0.0.weight"

    def answer(site, exchange, request):
        shapes = InputSketch.of(request, strategy.settings).shapes
        sketches = {layer: torch.zeros(shape) for layer, shape in shapes.items()}
        diagonal, examples, ratio = {"north": ([9.0, 1, 2, 0], 6, 0.3), "south": ([-8.0, 2, 2, 2], 1, 1)}[site]
        sketches[name][:4, :4] = torch.diag(torch.tensor(diagonal))
        outside = {f"outside/{layer}": ratio * examples if layer == name else 0 for layer in sketches}
        return sketches | doubles(**outside) | {"examples": torch.tensor(examples)}

    options = {"method.name": "fot", "method.threshold": 0.8, "method.threshold_step": 0.1}
    strategy = strategy_among(["north", "south"], SECOND, answer, **options)

    strategy.after_task()

    # The sums 1, 3, 4, 2 have the energies 16, 9, 4, 1 in order, whose shares add up to 0.53, 0.83, 0.97 and 1.
    # ρ is (6·0.3 + 1)/7 = 0.4, and the second task's ε is 0.9, so ε' is (0.4 − 0.1)/0.4 = 0.75: two directions.
    torch.testing.assert_close(strategy.state.bundles["bases"].tensors()[name].abs(), torch.eye(27)[:, [2, 1]])


def test_fot_splits_its_sketches_into_messages():
    # a needs 4 columns of 2 numbers, and b needs 10 of 5. A message has room for 20 numbers.
    assert list(pieces({"a": 2, "b": 5}, 2, 20)) == [{"a": 4, "b": 2}, {"b": 4}, {"b": 4}]


def test_cfed_has_six_learners_and_four_reviewers_but_none_in_the_first_task():
    def reviewers(history):
        names = [f"site-{index}" for index in range(10)]
        strategy = strategy_among(names, history, **{"method.name": "cfed", "method.public_size": 2})
        strategy.invited, strategy.state.bundles["teacher"] = names, strategy.model.pack()
        return sum("public" in strategy.payload(site).bundles for site in names)

    assert (reviewers(FIRST), reviewers(SECOND)) == (0, 4)
    assert [reviewer_count(sites, 0.4) for sites in (1, 2, 5)] == [0, 1, 2]


def test_a_reviewer_depends_on_neither_its_own_images_nor_any_label():
    def update(own, labels):
        public = support.image_set(support.pictures("red", 6), labels).pack()
        return learner_of("cfed", bundles={"public": public}, data=own).train().bundles[MODEL]

    assert (
        update(images_of([2, 3]), [0] * 6)
        == update(images_of([3] * 9, seed=4), [3] * 6)
        != learner_of("cfed").model.pack()
    )


def test_a_reviewer_gives_new_classes_no_probability():
    # The teacher says ½, ½, 0, and the student ¼ for each of four.
    assert review_loss(torch.zeros(1, 4), torch.zeros(1, 2), ReviewOptions()).item() == pytest.approx(0.1 * math.log(4))


def test_public_images_come_from_any_depth_of_a_folder(tmp_path):
    with pytest.raises(InputError, match="at least two readable pictures"):
        public_images(tmp_path, 5, 8, seed=0)
    support.write_class(tmp_path / "a/b", support.pictures("red", 3))

    assert sorted(public_images(tmp_path, 5, 8, seed=0).tolist()) == sorted(support.pictures("red", 3).tolist())
