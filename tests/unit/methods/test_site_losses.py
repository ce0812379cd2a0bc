"""The whole loss of a site's step, on networks whose outputs the test dictates."""

from math import log, sqrt

import pytest
import torch
from torch import nn
from torch.nn import functional

from can_flower.data.images import Batch
from can_flower.messages import COMPANION, Bundle
from can_flower.methods.fedweit import body_weights
from client_app.learners.parts.replay import Replayed
from tests.support.bench import FIRST, SECOND, images_of, learner_of, model_of

WIDTH = 128
AT_ONCE = [["a", "b", "c", "d"]]

# Three real images and two replayed ones, as the odds that a network gives the classes. The first two classes are old.
REAL, REAL_LABELS = [[1, 1, 3, 1], [2, 2, 1, 1], [1, 1, 2, 8]], [2, 2, 3]
REPLAYED, REPLAYED_LABELS = [[9, 1, 5, 5], [4, 1, 7, 8]], [0, 1]
TEACHER_ON_REPLAYED, TEACHER_ON_REAL = [[1, 16, 1, 1], [4, 1, 1, 1]], [[9, 1, 1, 1]] * 3

# Among the new classes the real labels have 3/4, 1/2 and 4/5, and among all they have 1/2, 1/6 and 2/3.
CROSS_ENTROPY_NEW, CROSS_ENTROPY_ALL = log(10 / 3) / 3, log(18) / 3
# Among all classes the replayed labels have 9/20 and 1/20, and 18 · 400/9 is 800.
HEAD_TERM = log(800) / 5
# T = 2 takes the odds' roots. The teacher says 1 : 4 where the student says 3 : 1, and they agree on the second image.
KL_ON_REPLAYED = (0.2 * log(0.2 / 0.75) + 0.8 * log(0.8 / 0.25)) / 2
# On each real image the teacher says 3 : 1 and the student 1 : 1.
KL_ON_REAL = 0.75 * log(1.5) + 0.25 * log(0.5)

OUR_ADDITIONS = {"head_weight": 0.7, "real_distillation": 0.3, "one_pass": True}


def features(odds, projected=None):
    """The first four are the logits, and those after them are for a projector to read."""
    rows = torch.tensor(odds).log()
    if projected:
        rows = torch.cat([rows, torch.tensor(projected)], dim=1)
    return functional.pad(rows, (0, WIDTH - rows.shape[1]))


def loss_of(method, history, *, real=None, replayed=None, teacher=None, bundles=None, companion=None, **options):
    """The loss on the images above. ``real``, ``replayed`` and ``teacher`` are the features for a projector."""
    learner = learner_of(method, history, bundles={"buffer": images_of([0, 1]).pack()} | (bundles or {}), **options)
    learner.model.backbone = nn.Identity()
    learner.model.head.assign(torch.eye(4, WIDTH), torch.zeros(4))
    if companion:
        learner.companion = companion
    if learner.task.old_count:
        old = learner.replay.teacher = model_of(learner.job.settings, 2)
        del old.backbone
        old.backbone = lambda _: features(TEACHER_ON_REAL)
        old.head.assign(torch.eye(2, WIDTH), torch.zeros(2))
        drawn = features(REPLAYED, replayed), torch.tensor(REPLAYED_LABELS), features(TEACHER_ON_REPLAYED, teacher)
        learner.replay.take = lambda _: Replayed(*drawn)
    return learner.loss(Batch(features(REAL, real), torch.tensor(REAL_LABELS))).item()


@pytest.mark.parametrize(
    ("history", "options", "expected"),
    [
        (AT_ONCE, {}, CROSS_ENTROPY_ALL),
        (SECOND, {}, CROSS_ENTROPY_NEW + 25 * KL_ON_REPLAYED),
        (SECOND, OUR_ADDITIONS, CROSS_ENTROPY_NEW + 25 * (KL_ON_REPLAYED + 0.3 * KL_ON_REAL) + 0.7 * HEAD_TERM),
    ],
)
def test_target_adds_twenty_five_times_the_distillation_without_t_squared(history, options, expected):
    assert loss_of("target", history, **options) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("replay_batch_size", "of_an_old_class"), [(0, 4), (4, 2)])
def test_the_head_term_is_adjusted_by_how_often_each_class_comes(replay_batch_size, of_an_old_class):
    # An epoch has 4 real images of each new class, in one batch of 8, and 8 or 4 replayed ones of two old classes.
    options = {"training.logit_adjustment": True, "replay_batch_size": replay_batch_size}
    learner = learner_of("can", bundles={"buffer": images_of([0, 1]).pack()}, **options)

    assert learner.replay._head_offsets.tolist() == pytest.approx([log(1 + of_an_old_class)] * 2 + [log(5)] * 2)


# The real images project to 1, 2 and 4, and their classes' anchors are 1, 1 and 2: the mean square is 5/3.
BOUND = 5 / 3 - 0.015
# The replayed ones project to 3 and 1. The teacher's 1 and 2 become 2 and 4 under its own projector.
DRIFT = (1**2 + 3**2) / 2
# With two old classes of four, κ = log₂ 3 = 1.584963 and δ = √½.
ALPHA_NEW, ALPHA_PREVIOUS = 0.461297, 0.448295  # 0.2 · (1 + 1/κ)/δ, and 0.4 · κ · δ.
LANDER_WITH_REPLAY = ALPHA_NEW * (CROSS_ENTROPY_NEW + 5 * BOUND) + ALPHA_PREVIOUS * (KL_ON_REPLAYED + DRIFT)


@pytest.mark.parametrize(
    ("history", "options", "expected"),
    [
        (AT_ONCE, {}, CROSS_ENTROPY_ALL + 5 * BOUND),
        (SECOND, {}, LANDER_WITH_REPLAY),
        (SECOND, OUR_ADDITIONS, LANDER_WITH_REPLAY + ALPHA_PREVIOUS * 0.3 * KL_ON_REAL + 0.7 * HEAD_TERM),
    ],
)
def test_lander_binds_real_features_to_their_anchors_and_replayed_ones_to_the_teachers(history, options, expected):
    fifth = torch.eye(WIDTH)[4:5]
    bundles = {
        "anchors": Bundle.of({"anchors": torch.tensor([[9.0], [7.0], [1.0], [2.0]])}),
        COMPANION: Bundle.of({"weight": fifth, "bias": torch.zeros(1)}),
        "teacher's projector": Bundle.of({"weight": 2 * fifth, "bias": torch.zeros(1)}),
    }
    projected = {"real": [[1], [2], [4]], "replayed": [[3], [1]], "teacher": [[1], [2]]}

    assert loss_of("lander", history, bundles=bundles, **projected, **options) == pytest.approx(expected, rel=1e-5)


# The two images of a class have the cosine 0.07 · log 4, and the third is at right angles: a partner's odds are 4 : 1.
COSINE, CONTRAST = 0.07 * log(4), log(5 / 4)
# Among the old classes the replayed labels have 9/10 and 1/5.
DDDR_WITH_REPLAY = CROSS_ENTROPY_NEW + 3 * CONTRAST + 0.5 * log(50 / 9) / 2 + 10 * KL_ON_REPLAYED


@pytest.mark.parametrize(
    ("history", "options", "expected"),
    [
        (AT_ONCE, {}, CROSS_ENTROPY_ALL + 3 * CONTRAST),
        (SECOND, {}, DDDR_WITH_REPLAY),
        (SECOND, OUR_ADDITIONS, DDDR_WITH_REPLAY + 10 * 0.3 * KL_ON_REAL + 0.7 * HEAD_TERM),
    ],
)
def test_dddr_contrasts_real_images_and_both_classifies_and_distils_replayed_ones(history, options, expected):
    real = [[2, 0, 0], [COSINE, sqrt(1 - COSINE**2), 0], [0, 0, 3]]

    loss = loss_of("dddr", history, real=real, companion=lambda rows: rows[:, 4:], contrast_weight=3, **options)

    assert loss == pytest.approx(expected, rel=1e-5)


def test_glfc_starts_with_binary_cross_entropy_summed_over_the_classes():
    learner = learner_of("glfc", FIRST)
    learner.model = torch.logit

    loss = learner.loss(Batch(torch.tensor([[0.8, 0.5], [0.5, 0.25]]), torch.tensor([0, 1])))

    assert loss.item() == pytest.approx(-(log(0.8 * 0.5) + log(0.5 * 0.25)) / 2)


def test_glfc_goes_on_with_half_the_compensated_loss_and_half_the_distillation():
    kept = images_of([0])
    learner = learner_of("glfc", state={"memory/pixels": kept.pixels, "memory/labels": kept.labels})
    learner.model, learner.frozen = nn.Identity(), lambda _: lambda _: torch.tensor([[0.75, 0.5]] * 3).logit()
    logits = torch.tensor([[0.8, 0.5, 0.5, 0.5], [0.4, 0.5, 0.5, 0.5], [0.5, 0.2, 0.9, 0.5]]).logit().requires_grad_()

    loss = learner.loss(Batch(logits, torch.tensor([0, 0, 2])))
    loss.backward()

    # The old class's images miss 1 by 0.2 and 0.6, so they weigh 0.5 and 1.5. The new one is alone, and weighs 1.
    compensated = -0.5 * log(0.8 / 8) - 1.5 * log(0.4 / 8) - log(0.5 * 0.8 * 0.9 * 0.5)
    # The targets are the teacher's 0.75 and 0.5, and then the label's. An output of 0.5 costs log 2 under any target.
    distilled = 8 * log(2) - 0.75 * log(0.8 * 0.4) - 0.25 * log(0.2 * 0.6) - 0.5 * log(0.2 * 0.8) - log(0.9)
    assert loss.item() == pytest.approx((compensated + distilled) / 3 / 2)
    # Each term's slope is the output less its target. The weights are constants.
    assert logits.grad[0, 0].item() == pytest.approx((0.5 * (0.8 - 1) + (0.8 - 0.75)) / 3 / 2, rel=1e-4)


# The base is 4, and this task has the mask −log 3 and the adaptive −2: its own weight is 4 · ¼ − 2 = −1.
OWN_PENALTY = 0.1 * 2 + 0.2 * log(3) + 0.01 / 2 * (log(3) ** 2 + 2**2)


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        # The input log 2 gives the label the odds ½ : 1. The base decays only here.
        (FIRST, log(3) + OWN_PENALTY + 0.01 / 2 * 4**2),
        # Two other sites add 2 · 3 − 1 · 2, so the weight is 3 and the odds are 8 : 1.
        # The old task has the adaptive −1 and the weight 4 · ½ − 1, which is 2 from its snapshot.
        (SECOND, log(9 / 8) + OWN_PENALTY + 0.1 * 1 + 3 / 2 * 2**2),
    ],
)
def test_fedweit_adds_sparsity_decay_and_the_old_tasks_drift_to_the_cross_entropy(history, expected):
    now, classes, name = len(history) - 1, 2 * len(history), "backbone.weight"
    parts = {"base": [[4.0]], f"{now}/mask": [-log(3)], f"{now}/adaptive": [[-2.0]], f"{now}/attention": []}
    bundles = {}
    if now:
        parts |= {"1/attention": [2.0, -1.0], "0/mask": [0.0], "0/adaptive": [[-1.0]], "0/snapshot": [[3.0]]}
        bundles["adaptives"] = Bundle.of({name: torch.tensor([[[3.0]], [[2.0]]])})
    state = {f"{part}/{name}": torch.tensor(value) for part, value in parts.items()}
    state |= {f"{task}/rest/head.bias": torch.zeros(2 * task + 2) for task in range(now + 1)}
    weights = {"sparsity": 0.1, "mask_sparsity": 0.2, "decay": 0.01, "retention": 3}
    learner = learner_of("fedweit", history, state=state, bundles=bundles, **weights)
    learner.model.backbone = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(learner.model.backbone.weight)  # No site sent this channel, so the site's own base counts.
    learner.model.head.assign(torch.tensor([[1.0], [0.0]] * len(history)), torch.zeros(classes))
    learner.body = body_weights(learner.model)
    learner.batches = lambda: [Batch(torch.tensor([[log(2)]]), torch.tensor([classes - 2]))]

    assert learner.train().values["loss"] == pytest.approx(expected, rel=1e-5)
