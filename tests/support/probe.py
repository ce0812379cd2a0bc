"""A user's method that has every hook of "Adding a method" in docs/architecture.md, and records what each one saw.

It uses no name that the page does not list.
"""

import json

import torch
from torch import nn

from can_flower.config import Count, Positive, Share, Weight
from can_flower.errors import UnsupportedError
from can_flower.messages import Bundle, Payload
from can_flower.messages.exchange import Exchange, Expected, Reveals, answers
from can_flower.messages.training import Train
from client_app.learners.base import Learner
from server_app.methods import Method
from strategies.continual import ContinualStrategy
from strategies.teacher import TeacherStrategy

NOTES = {"notes": Expected([range(10_000)], torch.uint8, 0, 255)}


def written(notes):
    return {"notes": torch.tensor(list(json.dumps(notes).encode()), dtype=torch.uint8)}


def read(answer):
    return json.loads(bytes(answer["notes"].tolist()))


def describe(task):
    return [task.index, list(task.names), list(task.classes), task.old_count, list(task.domains)]


def checksum(module):
    return sum(tensor.double().abs().sum().item() for tensor in module.parameters())


class ProbeRound(Train):
    """The update of site-4 never passes."""

    combine = None

    def layout(self):
        return NOTES

    def check(self, answer):
        if read(super().check(answer))["site"] == "site-4":
            raise ValueError("the probe refuses this update")
        return answer


class Double(Exchange):
    name = "double"
    combine = None
    reveals = Reveals.NOTHING
    with_model = False

    first: Bundle

    def layout(self):
        return {"labels": Expected([2], torch.int64)}


class Look(Exchange):
    name = "look"
    combine = None
    reveals = Reveals.SCORES

    def layout(self):
        return NOTES


class ProbeStrategy(TeacherStrategy):
    """It never chooses site-2."""

    class Options(TeacherStrategy.Options):
        bias: Positive = 1
        rare_share: Share = 1e-9

    @classmethod
    def adapt_settings(cls, settings):
        if settings.seed == 13:
            raise UnsupportedError("the probe refuses this seed")
        return settings

    def before_task(self):
        companion = nn.Linear(1, 1)
        nn.init.zeros_(companion.bias)
        self.share_companion(companion)
        self.state.values["rounds"] = []
        self.state.values["begun"] = self.state.values.get("begun", 0) + 1
        self.state.bundles.setdefault("first", Bundle.of({"labels": torch.tensor(list(self.task.classes))}))
        doubled = self.sites.each(Double(first=self.state.bundles["first"]), to=self.sites.names[1:3])
        seen = {
            "task": describe(self.task),
            "begun": self.state.values["begun"],
            "seed": self.settings.seed,
            "sites": list(self.sites.names),
            "outputs": len(self.model.head.bias),
            "doubled": {site: answer["labels"].tolist() for site, answer in doubled.items()},
        }
        self.record("before", seen)

    def choose_sites(self):
        return self.sample_sites(dict.fromkeys(self.sites.names, 1) | {"site-2": self.options.rare_share})

    def payload(self, site):
        return Payload({"site": site}, super().payload(site).bundles)

    def combine(self, updates):
        seen = {
            site: {
                "examples": update.examples,
                "loss": update.loss,
                "whole": update.weights.keys() == self.model.pack().tensors().keys(),
                "head": update.weights["head.weight"].double().sum().item(),
                "sent": read(update.answer),
            }
            for site, update in updates.items()
        }
        self.state.values["rounds"].append(seen)
        weights = super().combine(updates)
        return weights | {"head.bias": torch.full_like(weights["head.bias"], self.options.bias)}

    def after_task(self):
        looks = self.sites.each(Look(), to={site: self.payload(site) for site in self.sites.names})
        self.record("rounds", self.state.values["rounds"])
        self.record("after", {site: read(answer) for site, answer in looks.items()})
        self.record("backbone", checksum(self.model.backbone))
        super().after_task()


class ProbeLearner(Learner):
    class Options(Learner.Options):
        steps: Count = 1
        pull: Weight = 0

    def build_companion(self):
        return nn.Linear(1, 1)

    def batches(self):
        return iter([next(iter(super().batches()))] * self.options.steps)

    def loss(self, batch):
        loss = self.cross_entropy(self.model.head(self.model.backbone(batch.images)), batch.labels)
        loss = loss - self.options.pull * loss.detach() * self.companion.bias.sum()
        self.losses.append(loss.item())
        return loss

    def train(self):
        self.losses = []
        self.seen = {"bias": self.model.head.bias.tolist(), "companion before": self.companion.bias.item()}
        self.state["rounds"] = self.state.get("rounds", torch.tensor(0)) + 1
        return super().train()

    def round_answer(self):
        after = {
            "site": self.job.request.values["site"],
            "losses": self.losses,
            "companion after": self.companion.bias.item(),
            "head": self.model.head.weight.double().sum().item(),
        }
        return written(self.seen | after)

    @answers(Double)
    def double(self, request):
        return {"labels": 2 * request.first.tensors()["labels"]}

    @answers(Look)
    def look(self, request):
        seen = {
            "task": describe(self.task),
            "labels": [label for _, labels in self.data.in_order() for label in labels.tolist()],
            "rounds": int(self.state.get("rounds", 0)),
            "backbone": checksum(self.model.backbone),
        }
        if self.task.old_count:
            teacher, (images, _) = self.frozen("teacher"), next(iter(self.data.in_order()))
            logits = teacher.head(teacher.backbone(images))
            seen["teacher"] = {"outputs": logits.shape[1], "trains": logits.requires_grad}
        return written(seen)


class OptionalLook(Look):
    name = "optional_look"
    required = False


class AskingStrategy(ContinualStrategy):
    class Options(ContinualStrategy.Options):
        required: bool = False

    def after_task(self):
        self.record("answers", self.sites.each(Look() if self.options.required else OptionalLook()))


class MumblingLearner(Learner):
    @answers(Look)
    def look(self, request):
        return {"mumble": torch.zeros(1)}


class SignedStrategy(TeacherStrategy):
    def after_task(self):
        self.record("signed", self.task.index)
        super().after_task()


class IdleLearner(Learner):
    def loss(self, batch):
        return 7 + 0 * super().loss(batch)


METHOD = Method(
    strategy=ProbeStrategy,
    learner=ProbeLearner,
    round=ProbeRound,
    exchanges=[Double, Look],
    summary="A probe",
    needs="sites",
    leaves_a_site="all",
)
MUMBLING = Method(strategy=AskingStrategy, learner=MumblingLearner, exchanges=[Look, OptionalLook])
SERVER_HALF = Method(strategy=SignedStrategy)
SITE_HALF = Method(learner=IdleLearner)
