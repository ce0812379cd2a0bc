"""A user's method that has every hook of the released docs/adding-a-method.md, and records what each one saw.

It uses no name that the page does not list. Never adapt it: it stands for files that users already have.
"""

import torch
from torch import nn

from can_flower.config import Count, Positive, Share, Weight
from can_flower.errors import UnsupportedError
from can_flower.messages import Bundle, Payload
from client_app.learners.base import Learner
from server_app.methods import Method
from strategies.continual import ContinualStrategy
from strategies.federation.sites import Exchange
from strategies.teacher import TeacherStrategy


def describe(task):
    return [task.index, list(task.names), list(task.classes), task.old_count, list(task.domains)]


def checksum(module):
    return sum(tensor.double().abs().sum().item() for tensor in module.parameters())


def refuse(reply):
    raise ValueError("the probe refuses this answer")


class ProbeStrategy(TeacherStrategy):
    """It never chooses site-2, and drops every update of site-4."""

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
        exchange = Exchange(name="double", read=lambda reply: reply.bundles["twice"].tensors()["labels"].tolist())
        request = Payload(values={}, bundles={"first": self.state.bundles["first"]})
        seen = {
            "task": describe(self.task),
            "begun": self.state.values["begun"],
            "seed": self.settings.seed,
            "sites": list(self.sites.names),
            "outputs": len(self.model.head.bias),
            "doubled": self.sites.ask(exchange, dict.fromkeys(self.sites.names[1:3], request)),
        }
        self.record("before", seen)

    def choose_sites(self):
        return self.sample_sites(dict.fromkeys(self.sites.names, 1) | {"site-2": self.options.rare_share})

    def payload(self, site):
        return Payload({"site": site}, super().payload(site).bundles)

    def check_reply(self, reply):
        if reply.values["site"] == "site-4":
            raise ValueError("the probe refuses this update")

    def combine(self, updates):
        seen = {
            site: {
                "examples": update.examples,
                "loss": update.loss,
                "whole": update.weights.keys() == self.model.pack().tensors().keys(),
                "head": update.weights["head.weight"].double().sum().item(),
                "sent": update.payload.values["seen"],
            }
            for site, update in updates.items()
        }
        self.state.values["rounds"].append(seen)
        weights = super().combine(updates)
        return weights | {"head.bias": torch.full_like(weights["head.bias"], self.options.bias)}

    def after_task(self):
        self.record("rounds", self.state.values["rounds"])
        self.record("after", self.ask_all(Exchange("look", lambda reply: reply.values, required=True)))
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
        seen = {"bias": self.model.head.bias.tolist(), "companion before": self.companion.bias.item()}
        reply = super().train()
        self.state["rounds"] = self.state.get("rounds", torch.tensor(0)) + 1
        seen |= {
            "losses": self.losses,
            "companion after": self.companion.bias.item(),
            "head": self.model.head.weight.double().sum().item(),
        }
        return Payload(reply.values | {"site": self.job.request.values["site"], "seen": seen}, reply.bundles)

    def answer_double(self):
        labels = self.job.request.bundles["first"].tensors()["labels"]
        return Payload(bundles={"twice": Bundle.of({"labels": 2 * labels})})

    def answer_look(self):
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
        return Payload(seen)


class RefusingStrategy(ContinualStrategy):
    class Options(ContinualStrategy.Options):
        required: bool = False

    def after_task(self):
        exchange = Exchange("look", refuse, required=self.options.required)
        self.record("exchange", [exchange.name, exchange.read is refuse, exchange.required])
        self.record("answers", self.ask_all(exchange))


class QuietLearner(Learner):
    def answer_look(self):
        return Payload()


METHOD = Method(strategy=ProbeStrategy, learner=ProbeLearner, summary="A probe", needs="sites", leaves_a_site="all")
REFUSING = Method(strategy=RefusingStrategy, learner=QuietLearner)
SERVER_HALF = Method(strategy=TeacherStrategy)
SITE_HALF = Method(learner=QuietLearner)
