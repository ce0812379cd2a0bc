"""The losses of TARGET's and LANDER's generators and students, on two images of one pixel."""

from math import log, sqrt

import pytest
import torch
from torch import nn

from can_flower.data.images import Batch
from strategies.methods.lander import LanderStrategy, LanderSynthesis
from strategies.methods.target import TargetSynthesis
from tests.support.bench import model_of, settings_of, strategy_of

# The teacher's features are the pixels. It gives the two images the odds 3 : 1 and 1 : 4.
BATCH = Batch(torch.tensor([[2.0, 0.0, 1.0], [0.0, 2.0, 5.0]])[:, :, None, None], torch.tensor([1, 0]))
HEAD = torch.tensor([[log(3) / 2, 0, 0], [0, log(4) / 2, 0]])

CROSS_ENTROPY = (log(4) + log(5)) / 2
# The channels have the means 1, 1, 3 and the variances 1, 1, 4, where BatchNorm remembers zeros and ones.
PRIOR = sqrt(1 + 1 + 9) + 3
# The projector reads the third channel, 1 and 5, and the labels' anchors are 0 and 2.
BOUND = (1**2 + 3**2) / 2 - 0.015
# This student chooses the teacher's class only for the first image.
STUDENT = torch.tensor([[0.9, 0.1], [0.6, 0.4]]).log()
ADVERSARIAL = -(0.75 * log(0.75 / 0.9) + 0.25 * log(0.25 / 0.1)) / 2


@pytest.fixture(autouse=True)
def without_a_text_encoder(monkeypatch):
    monkeypatch.setattr(LanderStrategy, "open_resources", lambda _: None)


def reader_of(channel):
    layer = nn.Linear(3, 1)
    layer.load_state_dict({"weight": torch.eye(3)[[channel]], "bias": torch.zeros(1)})
    return layer


def teacher_with(settings, head):
    model = model_of(settings, 2)
    model.backbone = nn.Sequential(nn.BatchNorm2d(3, eps=1e-12), nn.Flatten())
    model.head.assign(head, torch.zeros(2))
    return model.eval()


def synthesis_of(method, **options):
    settings = settings_of(method, **{"method.synthesis.width": 2}, **options)
    strategy = strategy_of(settings, teacher_with(settings, HEAD))
    if method == "target":
        return TargetSynthesis(strategy)
    return LanderSynthesis(strategy, reader_of(2), anchors=torch.tensor([[2.0], [0.0]]))


@pytest.mark.parametrize(
    ("method", "options", "unopposed"),
    [
        ("target", {}, 0.5 * CROSS_ENTROPY + 10 * PRIOR),
        ("target", {"bn_weight": 0}, 0.5 * CROSS_ENTROPY),
        ("lander", {"bn_weight": 2}, 0.5 * CROSS_ENTROPY + 2 * PRIOR + 5 * BOUND),
    ],
)
def test_the_generators_loss_has_each_term_at_its_weight(method, options, unopposed):
    synthesis = synthesis_of(method, adversarial_weight=3, **options)

    losses = [synthesis.loss(*BATCH, student).item() for student in (None, lambda _: STUDENT)]

    assert losses == pytest.approx([unopposed, unopposed + 3 * ADVERSARIAL], rel=1e-5)


# T = ½ squares the teacher's odds, to 9 : 1 and 1 : 16, and the student's are even.
KL = (0.9 * log(1.8) + 0.1 * log(0.2) + log(2 / 17) / 17 + 16 * log(32 / 17) / 17) / 2
# The student's projector reads 2 and 0, where the teacher's reads 1 and 5.
GAP = (1**2 + 5**2) / 2


@pytest.mark.parametrize(("method", "expected"), [("target", 0.5**2 * KL), ("lander", 0.5**2 * KL + 5 * GAP)])
def test_the_students_loss_is_distillation_with_t_squared(method, expected):
    schedule = {"warmup_rounds": 0, "rounds": 2, "reference_steps": 1}
    options = {f"method.synthesis.{key}": value for key, value in schedule.items()}
    synthesis, losses = synthesis_of(method, student_temperature=0.5, **options), []
    synthesis.student, synthesis.student_projector = teacher_with(synthesis.settings, 0 * HEAD), reader_of(0)
    synthesis.generate = lambda _: Batch(BATCH.images.movedim(1, 3), BATCH.labels)
    synthesis.teach = lambda _, loss, *rest: losses.append(loss(BATCH).item())

    synthesis.run()

    assert losses == pytest.approx([expected], rel=1e-5)
