"""Messages that are lost on their way, and sites that restart in mid-round, on the in-process Grid."""

import pytest
from flwr.app import Error, Message
from flwr.common.constant import ErrorCode

from can_flower.messages import decode
from tests import support
from tests.support import grids
from tests.support.trust import DEPLOYED, Sites

TWO_ROUNDS = (*DEPLOYED[:3], "training.rounds=2", "training.epochs=1", "method.name=finetune", "data.holdout=0")
MASKS = ["federation.secure_sums=false", "federation.secure_sums=true"]


class Unsteady(Sites):
    """South's first ``losses`` messages of round 1 fail as they would at a SuperLink.

    With ``away``, its node goes too, and a new one is there after so many looks at who is online.
    """

    def __init__(self, root, losses=1, away=None, after_work=False):
        super().__init__(root)
        self.losses, self.away, self.after_work, self.looks_left = losses, away, after_work, None

    def deliver(self, message):
        envelope = decode(message.content)[1]
        if not (self.losses and (envelope["site"], envelope["round"]) == ("south", 1)):
            return super().deliver(message)
        self.losses -= 1
        if self.after_work:
            super().deliver(message)
        if self.away is None:
            return Message(Error(ErrorCode.MESSAGE_UNAVAILABLE, "It is gone."), reply_to=message)
        del self.nodes[message.metadata.dst_node_id]
        self.looks_left = self.away
        return Message(Error(ErrorCode.NODE_UNAVAILABLE, "Its node is gone."), reply_to=message)

    def get_node_ids(self):
        if self.looks_left == 0:
            self.start("south", node=77)
        if self.looks_left is not None:
            self.looks_left -= 1
        return super().get_node_ids()


def attendance(out):
    return [line["sites"] for line in support.rounds(out)]


@pytest.fixture(scope="module", params=MASKS)
def calm(config, tmp_path_factory, request):
    root = tmp_path_factory.mktemp("calm")
    support.train(config, root / "run", *TWO_ROUNDS, request.param, grid=Sites(root))
    return request.param, support.weights(root / "run")


@pytest.mark.parametrize("after_work", [False, True], ids=["before its work", "after it"])
@pytest.mark.parametrize("fault", [{"losses": 2}, {"away": 5}], ids=["lost twice", "restarted"])
def test_a_site_gets_its_message_again_and_the_run_is_the_same(config, tmp_path, calm, fault, after_work):
    masks, weights = calm
    sites = Unsteady(tmp_path, **fault, after_work=after_work)

    support.train(config, tmp_path / "run", *TWO_ROUNDS, masks, "federation.wait=120", grid=sites)

    assert not sites.losses and attendance(tmp_path / "run") == [grids.SITES] * 2
    assert support.weights(tmp_path / "run") == weights
    assert sum(line["kind"] == "train" and "exchange" not in line for line in sites.audit("north")) == 2


def test_a_message_that_is_lost_three_times_is_given_up(config, tmp_path):
    sites = Unsteady(tmp_path, losses=10)

    support.train(config, tmp_path / "run", *TWO_ROUNDS, MASKS[0], grid=sites)

    assert sites.losses == 7 and attendance(tmp_path / "run") == [["north", "west"], grids.SITES]


def test_a_site_that_stays_away_is_waited_for_only_so_long(config, tmp_path, capsys):
    support.train(config, tmp_path / "run", *TWO_ROUNDS, MASKS[0], grid=Unsteady(tmp_path, away=10**9))

    assert attendance(tmp_path / "run") == [["north", "west"]] * 2
    assert "south: it went offline, and did not come back in time" in capsys.readouterr().err
