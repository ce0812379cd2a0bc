import json
import math
import shutil

import pytest
import torch
from torch import nn

from can_flower.data.images import Batch
from can_flower.errors import InputError
from can_flower.messages import ANSWER, COMPANION, Bundle
from can_flower.messages.training import Update
from can_flower.methods import mfcl
from can_flower.methods.af_fcl import Flow
from can_flower.methods.dddr import Diffusion, DiffusionOptions, Embeddings
from can_flower.methods.fedcil import Acgan, ConditionalGenerator, GanOptions, GanParts, consistency_loss, energy_score
from can_flower.methods.lander import TextEncoder, bounding_loss, class_words
from can_flower.models.generator import Generator, GeneratorSettings
from can_flower.replay.losses import adversarial_loss, loss_weights
from client_app.learners.methods.af_fcl import replay_weights
from client_app.learners.methods.dddr import contrastive_loss
from strategies.federation.totals import aggregate
from strategies.methods.dddr import mean_of_holders
from strategies.methods.fedcil import balanced_batch, balanced_batches
from strategies.methods.lander import LanderOptions, NoisyLayer
from strategies.methods.mfcl import diversity_loss, smoothness_loss, statistics_divergence
from strategies.methods.target import TargetSynthesis
from tests import support
from tests.support import stand_ins
from tests.support.bench import FIRST, SECOND, ask, images_of, learner_of, model_of, settings_of, strategy_of
from tests.support.made_up import doubles, filled, reply, run_round, strategy_among

TINY = {"width": 4, "warmup_rounds": 1, "rounds": 3, "steps": 2, "batch_size": 6, "reference_steps": 1}
SYNTHESIS = {f"method.synthesis.{key}": value for key, value in TINY.items()}


@pytest.mark.parametrize(("cap", "expected"), [(10, 10), (99, 18)])
def test_targets_buffer_is_the_pool_up_to_the_cap_and_synthesis_leaves_the_teacher_alone(cap, expected):
    strategy = strategy_among(["north"], FIRST, **SYNTHESIS | {"method.name": "target", "method.buffer_size": cap})
    before = strategy.model.pack()

    strategy.after_task()
    strategy.task = type(strategy.task)(SECOND)

    assert strategy.model.pack() == before == strategy.state.bundles["teacher"]
    assert len(strategy.payload("north").bundles["buffer"].tensors()["pixels"].unique(dim=0)) == expected


@pytest.mark.parametrize("update", ["gradients", "reptile"])
def test_a_round_of_target_moves_the_generator_by_one_adam_step(update):
    settings = settings_of("target", **SYNTHESIS | {"method.synthesis.meta_update": update})
    synthesis = TargetSynthesis(strategy_of(settings, model_of(settings, 2)))
    before = synthesis.generator.project.weight.clone()

    synthesis.generate(None)

    # Adam's first step is its rate, whatever the gradient's size.
    assert (synthesis.generator.project.weight - before).abs().median().item() == pytest.approx(0.02, rel=0.01)


def test_the_adversarial_loss_counts_only_images_on_which_both_agree():
    teacher, student = (
        torch.tensor([[0.5, 0.25, 0.25]] * 2).log(),
        torch.tensor([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1]]).log(),
    )

    assert adversarial_loss(teacher, teacher) == 0
    assert adversarial_loss(teacher, student).item() == pytest.approx(-(math.log(5 / 8) + math.log(2.5)) / 2 / 2)


def test_short_epochs_of_target_end_with_the_buffer():
    given = {"bundles": {"buffer": images_of([0, 1] * 5).pack()}, "data": images_of([2, 3] * 20)}

    assert [len(list(learner_of("target", short_epochs=short, **given).batches())) for short in (False, True)] == [5, 2]


def test_the_generator_of_table_5_starts_at_a_sixteenth():
    generator = Generator(224, GeneratorSettings(width=128, doublings=4))

    assert generator.start == (14, 14, 128)
    assert [each.out_channels for each in generator.modules() if isinstance(each, nn.Conv2d)] == [128, 128, 64, 64, 3]


@pytest.mark.parametrize(("distance", "loss", "gradient"), [(0.1, 0, 0), (0.2, 0.025, 0.2)])
def test_landers_bound_is_zero_inside_the_radius(distance, loss, gradient):
    projected = torch.full((1, 2), distance, requires_grad=True)

    value = bounding_loss(projected, torch.zeros(1, 2), 0.015)
    value.backward()

    assert (value.item(), projected.grad[0, 0].item()) == pytest.approx((loss, gradient))


@pytest.mark.parametrize(("old", "classes", "expected"), [(20, 40, (0.3472, 1.2423)), (80, 100, (0.2630, 2.0294))])
def test_landers_weights(old, classes, expected):
    assert loss_weights(old, classes, alpha_current=0.2, alpha_base=0.4) == pytest.approx(expected, abs=1e-4)


def test_the_noisy_layer_differs_every_ten_rows():
    assert NoisyLayer(23, 4)(torch.ones(23, 4))[:, 0].round(decimals=4).unique_consecutive(return_counts=True)[
        1
    ].tolist() == [10, 10, 3]


def test_lander_restores_the_model_that_was_sent_out_in_the_best_round(config, pretrained):
    pretrained("lander")
    chosen = {
        "method.name": "lander",
        "method.text_encoder": str(config.with_name("text")),
        "method.restore_best": True,
    }
    strategy = strategy_among(["north"], FIRST, **SYNTHESIS | chosen)
    strategy.before_task()
    for number, loss in enumerate([3.0, 1.0, 2.0], start=1):
        parts = {ANSWER: doubles(loss=loss), COMPANION: strategy.state.bundles[COMPANION].tensors()}
        weights = strategy.model.state_dict() | {"head.bias": torch.full((2,), float(number))}
        strategy.model.load(strategy.combine({"north": Update(weights, 1, 0, parts)}))

    strategy.after_task()

    assert strategy.model.head.bias.tolist() == [1, 1]  # The second round started from the first one's result.


def test_a_real_encoder_puts_related_classes_together_at_the_authors_scale():
    from huggingface_hub import try_to_load_from_cache

    name = LanderOptions().text_encoder
    if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"{name} has not been downloaded")

    tiger, lion, bus = anchors = TextEncoder(name).embed(["tiger", "lion", "bus"])

    assert anchors.square().mean(1).tolist() == pytest.approx([9.7**2 / 512] * 3)
    assert (tiger - lion).norm() < min((tiger - bus).norm(), (lion - bus).norm())


def test_an_encoder_without_its_vocabulary_fetches_it_or_is_refused(tmp_path, monkeypatch):
    from transformers import AutoTokenizer

    stand_ins.text_encoder(tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", tmp_path / "weights", ignore=shutil.ignore_patterns("vocab*", "*token*"))
    with pytest.raises(InputError, match=r"method\.text_encoder.*no vocabulary"):
        TextEncoder(str(tmp_path / "weights"))

    # As in a first download, where the weights have arrived and the rest is still on the hub.
    load = AutoTokenizer.from_pretrained
    monkeypatch.setattr(
        AutoTokenizer,
        "from_pretrained",
        lambda name, local_files_only=False: load(name if local_files_only else tmp_path / "whole"),
    )
    cat, dog = TextEncoder(str(tmp_path / "weights")).embed(["cat", "dog"])

    assert not torch.equal(cat, dog)


def test_a_diffusion_model_without_its_vocabulary_is_refused(tmp_path):
    stand_ins.diffusion_model(tmp_path / "model")
    for path in (tmp_path / "model/tokenizer").iterdir():
        if path.name != "tokenizer_config.json":
            path.unlink()

    with pytest.raises(InputError, match=r"method\.diffusion_model.*no vocabulary"):
        Diffusion(DiffusionOptions(diffusion_model=str(tmp_path / "model")), torch.device("cpu"))


def test_an_encoder_that_is_not_there_is_named(tmp_path):
    with pytest.raises(InputError, match=r"method\.text_encoder: cannot load"):
        TextEncoder(str(tmp_path))


@pytest.mark.parametrize(
    ("file", "content"),
    [("words.txt", "\ufeffn01\tsea lion, seal\r\n\r\n"), ("Labels.json", json.dumps({"n01": "sea lion, seal"}))],
)
def test_wordnet_ids_become_words(tmp_path, file, content):
    (tmp_path / file).write_text(content)

    assert class_words(["n01", "oak_tree"], tmp_path) == ["sea lion", "oak tree"]


@pytest.fixture
def diffusion_model(config, pretrained):
    pretrained("dddr")
    return {"diffusion_model": str(config.with_name("diffusion")), "diffusion_size": 8}


def test_a_class_that_is_absent_from_the_batch_gets_no_gradient(diffusion_model):
    diffusion = Diffusion(DiffusionOptions(**diffusion_model), support.CPU.device)
    table = diffusion.first_embedding().repeat(3, 1).requires_grad_()

    diffusion.denoising_loss(images_of([0, 2]).pixels, table[[0, 2]], torch.Generator()).backward()

    assert table.grad.any(1).tolist() == [True, False, True]


def test_inversion_changes_only_the_embeddings(diffusion_model):
    request = Embeddings(embeddings=Bundle.of({"table": torch.ones(2, 8) * torch.arange(8)}))
    learner = learner_of("dddr", FIRST, data=images_of([1, 1]), inversion_steps=2, **diffusion_model)
    pipeline = learner.diffusion.pipeline
    networks = nn.ModuleList([pipeline.text_encoder, pipeline.unet, pipeline.vae, learner.model])
    before = Bundle.of(networks.state_dict())

    answer = ask(learner, request)

    assert Bundle.of(networks.state_dict()) == before
    assert answer["held"].tolist() == [0, 1] and (answer["table"][1] - torch.arange(8)).abs().max() > 0.01
    assert not answer["table"][0].any()  # So it adds nothing to the sum for a class that it lacks.


def test_an_embedding_is_the_mean_over_the_sites_that_have_the_class():
    answers = [
        {"table": torch.tensor([[2.0], [4.0], [0.0]]), "held": torch.tensor([1, 1, 0])},
        {"table": torch.tensor([[8.0], [0.0], [0.0]]), "held": torch.tensor([1, 0, 0])},
    ]

    assert mean_of_holders(torch.ones(3, 1), aggregate(zip("ab", answers, strict=True))).tolist() == [[5], [4], [1]]


def test_the_contrastive_loss_skips_an_image_without_a_partner():
    # Three images at right angles: each of the pair gives its partner one half.
    assert contrastive_loss(torch.eye(3), torch.tensor([0, 0, 1])).item() == pytest.approx(math.log(2))


def test_the_head_term_of_mfcl_sends_the_backbone_no_gradient():
    options = {"method.synthesis.width": 4, "replay_batch_size": 4}
    settings = settings_of("mfcl", **options)
    bundles = {
        "generator": Bundle.of(mfcl.generator(settings, mfcl.GeneratorOptions.pick(settings.method)).state_dict())
    }

    def gradients(weight):
        learner = learner_of("mfcl", bundles=bundles, head_weight=weight, **options)
        learner.loss(next(learner.batches())).backward()
        return next(learner.model.backbone.parameters()).grad, learner.model.head.weight.grad

    (backbone, head), (other_backbone, other_head) = gradients(0), gradients(1)

    assert backbone.equal(other_backbone) and not head.equal(other_head)


def test_the_generator_terms_of_mfcl():
    matched = torch.tensor([[0.0], [1.0]])

    assert diversity_loss(50 * torch.eye(4)).item() == pytest.approx(0, abs=1e-6)
    assert diversity_loss(50 * torch.eye(4)[:2]).item() == pytest.approx(0.5, abs=1e-6)  # 1 − log 2/log 4.
    assert statistics_divergence(matched, matched) == 0
    assert statistics_divergence(matched, torch.tensor([[1.0], [4.0]])).item() == pytest.approx(
        math.log(2) - (1 - 2 / 4) / 2
    )
    assert smoothness_loss(torch.ones(1, 3, 8, 8)).item() == pytest.approx(0, abs=1e-10)


def test_the_flow_inverts_and_its_density_has_the_jacobian():
    torch.manual_seed(0)
    flow, features, labels = Flow(5, 8, 3), torch.randn(4, 5), torch.tensor([0, 1, 2, 1])

    latents, likelihoods = flow(features, labels)

    torch.testing.assert_close(flow.inverse(latents, labels), features)
    jacobian = torch.autograd.functional.jacobian(lambda row: flow(row[None], labels[:1])[0][0], features[0])
    torch.testing.assert_close(
        likelihoods[0], torch.distributions.Normal(0, 1).log_prob(latents[0]).sum() + jacobian.slogdet()[1]
    )


def test_a_replayed_feature_weighs_most_at_its_class_mean():
    # The real latents of class 0 have the mean 2 and the variance 1. Class 1 is absent.
    real, replayed = torch.tensor([[1.0], [3.0]]), torch.tensor([[2.0], [4.0], [2.0]])

    weights = replay_weights(replayed, torch.tensor([0, 0, 1]), real, torch.tensor([0, 0]), torch.tensor(0.25))

    assert weights.tolist() == pytest.approx([0.39894, 0.05399, 0.25], abs=1e-5)


def test_replay_in_af_fcl_reaches_only_the_layers_above_the_backbone():
    learner = learner_of("af-fcl", bundles={COMPANION: Bundle.of(Flow(128, 8, 4).state_dict())}, flow_width=8)

    learner.replay_loss(torch.randn(8, 128), learner.data.labels, torch.zeros(8)).backward()

    reached = {
        name.split(".")[-3] if "backbone" in name else "head"
        for name, each in learner.model.named_parameters()
        if each.grad is not None
    }
    assert reached == {"upper", "head"}
    assert all(each.grad is None for each in learner.companion.parameters())


def test_a_reply_with_a_broken_companion_is_dropped(capsys):
    strategy = strategy_among(["north", "south"], FIRST, **{"method.name": "af-fcl", "method.flow_width": 2})
    strategy.before_task()
    flow = strategy.state.bundles[COMPANION].tensors()
    companions = {
        "north": dict.fromkeys(flow, torch.tensor(1.0)),
        "south": {name: each + 1 for name, each in flow.items()},
    }

    run_round(strategy, 1, [reply(site, filled(strategy, 1), companion=each) for site, each in companions.items()])

    assert strategy.accepted == ["south"] and "Dropped the reply of north" in capsys.readouterr().err
    assert strategy.state.bundles[COMPANION] == Bundle.of(companions["south"])


def test_a_fedcil_site_replays_only_its_own_past_classes():
    def learner(history, classes, **given):
        settings = settings_of("fedcil", gan_width=8)
        parts = GanParts(settings, GanOptions(gan_width=8), model_of(settings, classes), classes)
        return learner_of("fedcil", history, bundles={COMPANION: Bundle.of(parts.state_dict())}, gan_width=8, **given)

    first = learner(FIRST, 2, data=images_of([1] * 4))
    first.train()
    assert first.round_answer()["past_classes"].tolist() == []
    second = learner(SECOND, 4, state=first.state, round=2)

    second.train()
    answer = second.round_answer()

    assert (answer["past_classes"].tolist(), answer["classes"].tolist()) == ([1], [1, 2, 3])
    assert set(second.replayed().labels.tolist()) == {1}
    assert second.past_generator.project.weight.equal(first.companion.generator.project.weight)


def test_consolidation_is_uniform_over_the_classes_however_they_are_held():
    torch.manual_seed(0)
    generator = ConditionalGenerator(settings_of("fedcil"), 8, 4)

    batch = balanced_batch([(generator, [0]), (generator, [0]), (generator, [0, 1, 3])], 900, support.CPU.device)

    counts = batch.labels.bincount().tolist()  # 300 each, with a deviation of 14.
    assert counts[2] == 0 and all(250 < counts[label] < 350 for label in (0, 1, 3))


def test_a_consolidation_batch_mixes_the_sites():
    torch.manual_seed(0)
    generator = ConditionalGenerator(settings_of("fedcil"), 8, 2)

    batch = next(balanced_batches([(generator, [0]), (generator, [1])], 32, support.CPU.device))

    assert len(batch.images) == 32 and set(batch.labels.tolist()) == {0, 1}


def plain_images(shades, labels):
    return Batch(torch.tensor(shades).view(-1, 1, 1, 1).expand(-1, 1, 2, 2), torch.tensor(labels))


@pytest.mark.parametrize(
    ("shades", "score"),
    [
        pytest.param([0.0, 4.0], 0, id="both shades"),  # 2 from the genuine ones on average, and 4 from each other.
        pytest.param([0.0, 0.0], 2, id="one shade"),
        pytest.param([2.0, 2.0], 2, id="their mean"),
        pytest.param([9.0, 9.0], 7, id="another class"),
    ],
)
def test_the_energy_score_is_least_for_varied_images_of_the_right_class(shades, score):
    genuine = plain_images([0.0, 4.0, 9.0], [0, 0, 1])

    assert energy_score(plain_images(shades, [0, 0]), genuine).item() == pytest.approx(score)


@pytest.mark.parametrize(("weight", "loss"), [(0, math.log(2 * 2 * 4)), (1, math.log(2 * 2 * 4 * 4))])
def test_the_discriminator_learns_the_labels_of_fakes_only_with_a_weight(weight, loss):
    settings, options = settings_of("fedcil"), GanOptions(gan_width=8, gan_batch_size=3, fake_label_weight=weight)
    model = model_of(settings, 4)
    parts = GanParts(settings, options, model, 4)
    for each in (*model.head.parameters(), *parts.judge.parameters()):
        nn.init.zeros_(each)  # Each real-or-fake term is then log 2, and each cross-entropy log 4.
    optimisers = (torch.optim.SGD(each.parameters()) for each in (parts.judge, parts.generator))
    side = settings.data.image_size
    lone_image = Batch(torch.randn(1, 3, side, side), torch.tensor([2]))

    assert Acgan(model, parts, *optimisers, options).step([lone_image]).item() == pytest.approx(loss)
    assert all(each.isfinite().all() for each in parts.generator.parameters())


def test_the_consistency_terms_of_fedcil():
    even, leaning = torch.zeros(1, 2), torch.tensor([[0.8, 0.2]]).log()

    # KL(even ‖ leaning) is log 1.25, the second KL is 0, and the cross-entropy is log 2.
    assert consistency_loss(leaning, even, even, even, torch.tensor([0])).item() == pytest.approx(math.log(2.5))
