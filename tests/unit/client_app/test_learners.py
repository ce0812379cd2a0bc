from dataclasses import replace
from math import log

import pytest
import torch

from benchmarks.workload import Workload
from can_flower.data.images import Batch
from can_flower.data.tasks import Task
from can_flower.methods.can import Expertise, Profile
from can_flower.training.compute import Compute
from client_app.learners.base import Learner
from client_app.learners.methods.can import CanLearner
from client_app.learners.methods.lwf import LwfLearner
from tests import support
from tests.support.bench import ask


def job(precision="float32", **changes):
    """A site with two images of each of five new classes, after a task of five others."""
    small = {"data.image_size": 8, "training.threads": 1, "training.precision": precision, "method.buffer_size": 10}
    workload = replace(Workload.named("cnn", "cpu", **small | changes), images=10)
    return workload.job(Compute.choose(workload.settings.training).activate())


def always(model, label):
    """Make a model answer with one label, so firmly that a little training changes nothing."""
    with torch.no_grad():
        model.head.bias[label] = 1000


@pytest.mark.parametrize(
    ("history", "kind", "expected"),
    [
        ([["a", "b"], ["c", "d"]], "new", log(2)),
        ([["a", "b"], ["c", "d"]], "all", log(4)),
        ([["a", "b", "c"], ["d"]], "new", log(4)),
        ([["a", "b"], ["a", "c", "d"]], "new", log(4)),
    ],
)
def test_cross_entropy_spans_the_new_logits_only_where_that_can_work(history, kind, expected):
    learner = Learner(replace(job(**{"method.cross_entropy": kind}), task=Task(history)))
    logits = torch.zeros(1, 4, requires_grad=True)

    loss = learner.cross_entropy(logits, torch.tensor([3]))
    loss.backward()

    assert loss.item() == pytest.approx(expected)
    assert logits.grad[0, :2].any() == (expected == log(4))


def test_logit_adjustment_adds_the_log_of_the_counts_plus_one():
    data = support.image_set(support.pictures("red", 5), [0, 0, 0, 0, 1])
    learner = Learner(replace(job(**{"training.logit_adjustment": True}), task=Task([["a", "b", "c"]]), data=data))

    # Equal logits become the odds 5 : 2 : 1.
    assert learner.cross_entropy(torch.zeros(1, 3), torch.tensor([1])).item() == pytest.approx(log(8 / 2))


def test_lwf_adds_three_times_the_distillation_without_t_squared():
    learner = LwfLearner(replace(job(), task=Task([["a", "b"], ["c", "d"]])))
    learner.model = lambda _: torch.zeros(1, 4)
    learner.frozen = lambda _: lambda _: torch.tensor([[9.0, 1.0]]).log()

    loss = learner.loss(Batch(None, torch.tensor([2])))

    assert loss.item() == pytest.approx(log(2) + 3 * (0.75 * log(1.5) + 0.25 * log(0.5)))


def test_a_round_leaves_the_teacher_as_it_was():
    learner = LwfLearner(job())
    before = learner.frozen("teacher").pack()

    learner.train()

    assert learner.frozen("teacher").pack() == before


@pytest.mark.parametrize("precision", support.PRECISIONS)
def test_the_head_term_sends_the_backbone_no_gradient(precision):
    def gradients(weight):
        learner = CanLearner(job(precision, **{"method.head_weight": weight}))
        with learner.job.compute.autocast():
            loss = learner.loss(next(learner.batches()))
        loss.backward()
        return next(learner.model.backbone.parameters()).grad, learner.model.head.weight.grad

    (backbone, head), (other_backbone, other_head) = gradients(0), gradients(1)

    assert torch.equal(backbone, other_backbone)
    assert not torch.equal(head, other_head)


def test_expertise_is_scored_on_own_images_for_new_classes_and_on_the_buffer_for_old():
    for label in (1, 7):
        learner = CanLearner(job())
        always(learner.model, label)

        # Two images of each class: 2 right is 3/4, and none right is 1/4.
        assert ask(learner, Expertise(classes=10))["scores"].tolist() == [
            0.75 if each == label else 0.25 for each in range(10)
        ]


def test_profiling_takes_tau_steps_and_measures_on_the_probe():
    given = job(**{"method.profile_steps": 3})
    probe = support.image_set(support.pictures("red", 5), [0, 0, 1, 2, 3]).pack()
    task = Task([["0", "1", "2"], ["3", "4"], given.task.history[1]])
    learner = CanLearner(replace(given, task=task))
    always(learner.model, 0)

    # 2 of the first task's 4 are right, and none of the second's, which is raised to ε = 0.05.
    assert ask(learner, Profile(probe=probe, probe_sizes=[4, 1]))["weights"].tolist() == [2, 20]
    assert learner.model.state_dict()["backbone.stages.0.1.num_batches_tracked"] == 3


@pytest.mark.parametrize("precision", support.PRECISIONS)
def test_stored_views_carry_the_teachers_features_of_those_very_views(precision):
    learner = CanLearner(job(precision, **{"method.replay_views": 3}))

    with learner.job.compute.autocast():
        replayed = learner.replay.take(45)
        afresh = learner.replay.teacher.backbone(replayed.images)

    assert len(learner.replay.views[0]) == 30
    assert replayed.teacher_features.dtype == getattr(torch, precision)
    torch.testing.assert_close(replayed.teacher_features, afresh)
