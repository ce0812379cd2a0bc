"""A user's own method, where it does something that none of ours does."""

import pytest
import torch

from can_flower.errors import FederationError, InputError
from can_flower.messages import Payload, decode
from can_flower.messages.exchange import Exchange, Expected, Reveals, answers
from client_app.learners.base import Learner
from server_app.methods import Method
from strategies.continual import ContinualStrategy
from tests import support
from tests.support.grids import Killed, Recording

BRIEF = ("tasks.classes=[[red,green]]", "training.epochs=1")


class Drawing(ContinualStrategy):
    def choose_sites(self):
        return sorted(self.sites.names[index] for index in torch.randperm(3)[:2])

    def payload(self, site):
        return Payload({"scale": 1 + torch.rand(()).item()})


class Scaling(Learner):
    def loss(self, batch):
        return self.job.request.values["scale"] * super().loss(batch)


class HeadSum(Exchange):
    name = "head_sum"
    combine = None
    reveals = Reveals.NOTHING
    with_model = False

    def layout(self):
        return {"sum": Expected(())}


class Asking(ContinualStrategy):
    def after_task(self):
        sums = [answer["sum"] for answer in self.sites.each(HeadSum()).values()]
        self.record("has the global model", [each.equal(self.model.head.weight.sum()) for each in sums])


class Summing(Learner):
    @answers(HeadSum)
    def head_sum(self, request):
        return {"sum": self.model.head.weight.sum()}


class Chatty(Learner):
    def train(self):
        return super().train() | Payload({"remark": "hello"})


DRAWING = Method(strategy=Drawing, learner=Scaling)
ASKING = Method(strategy=Asking, learner=Summing, exchanges=[HeadSum])
UNDECLARED = Method(strategy=Asking)
CHATTY = Method(learner=Chatty)


def test_draws_in_choose_sites_and_payload_are_the_same_after_a_resume(config, tmp_path):
    class Dying(Recording):
        def deliver(self, message):
            if decode(message.content)[1]["round"] == 3:
                raise Killed
            return super().deliver(message)

    settings = (f"method.name={__name__}:DRAWING", *BRIEF, "training.rounds=4")
    support.train(config, tmp_path / "whole", *settings)
    with pytest.raises(Killed):
        support.train(config, tmp_path / "cut", *settings, grid=Dying())

    support.resume(tmp_path / "cut", settings[0])

    assert support.weights(tmp_path / "cut") == support.weights(tmp_path / "whole")


def test_an_answer_to_a_request_without_a_model_has_the_global_one(config, tmp_path):
    results = support.train(config, tmp_path, f"method.name={__name__}:ASKING", *BRIEF)

    assert results["has the global model"] == [[True] * 3]


def test_an_exchange_that_the_method_does_not_list_is_never_sent(config, tmp_path):
    with pytest.raises(InputError, match="HeadSum, which is not among its `exchanges`"):
        support.train(config, tmp_path, f"method.name={__name__}:UNDECLARED", *BRIEF)


def test_nothing_undeclared_leaves_with_a_round(config, tmp_path):
    with pytest.raises(FederationError, match="holds 'remark', which is not declared"):
        support.train(config, tmp_path, f"method.name={__name__}:CHATTY", *BRIEF)


FAULTY = """\
from client_app.learners.base import Learner
from server_app.methods import Method
from strategies.continual import ContinualStrategy
{top}
class Mine({base}):
    def {hook}:
        return {body}
METHOD = Method({half}=Mine)
"""
AT_A_SITE = {"top": "", "base": "Learner", "hook": "loss(self, batch)", "half": "learner"}
ON_THE_SERVER = {"top": "", "base": "ContinualStrategy", "hook": "after_task(self)", "half": "strategy"}


@pytest.mark.parametrize(
    ("parts", "body", "kind", "message"),
    [
        (AT_A_SITE, "self.model(batch.images[:, :2])", FederationError, r"RuntimeError.* at \S*mine\.py:7"),
        (AT_A_SITE, "None", FederationError, r"AttributeError.* at \S*mine\.py:5, in Mine"),
        (ON_THE_SERVER, "self.model.head.grow(-1)", FederationError, r"RuntimeError.* at \S*mine\.py:7"),
        (ON_THE_SERVER | {"top": "1 / 0"}, "None", InputError, r"ZeroDivisionError.* at \S*mine\.py:4"),
        (ON_THE_SERVER, "return", InputError, r"mine\.py, line 7"),
    ],
)
def test_an_error_names_the_users_file_and_line(config, tmp_path, parts, body, kind, message):
    (tmp_path / "mine.py").write_text(FAULTY.format(**parts, body=body))

    with pytest.raises(kind, match=message):
        support.train(config, tmp_path / "run", f"method.name={tmp_path}/mine.py:METHOD", *BRIEF)
