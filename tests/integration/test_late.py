"""Rounds that do not wait, and the replies that come late."""

import pytest
import torch
from safetensors.torch import load

from can_flower.errors import FederationError, UnsupportedError
from can_flower.messages import MODEL, decode
from server_app.settings.reading import load_settings
from server_app.training.trainer import Trainer
from strategies.federation import late
from strategies.federation.late import discount, rebased
from tests import support
from tests.support import grids
from tests.support.trust import DEPLOYED, Sites

SLOW = ("federation.slow_sites=1", "federation.slowdown=2.5", "training.rounds=5", "training.epochs=1")
FINETUNE = ("method.name=finetune", "tasks.count=2", *SLOW)


@pytest.fixture
def punctual(monkeypatch):
    """A round takes exactly 1, or 2.5 at site-1."""
    monkeypatch.setattr(late, "JITTER", 0)


def test_a_late_change_is_discounted_and_added_to_the_current_model():
    def weights(weight, variance, steps):
        return {"weight": torch.tensor(weight), "running_var": torch.tensor(variance), "steps": torch.tensor(steps)}

    assert [discount(0), discount(3), discount(8)] == pytest.approx([1, 1 / 2, 1 / 3])
    moved = rebased(weights(5.0, 1.0, 14), sent=weights(1.0, 9.0, 10), current=weights(2.0, 2.0, 30), scale=0.5)
    assert {name: each.item() for name, each in moved.items()} == {"weight": 4, "running_var": 1.5, "steps": 32}


def test_a_slow_site_joins_later_rounds_of_its_own_task(config, tmp_path, punctual):
    """It works from 0 to 2.5, and from round 4 at 3 to 5.5, which the last round waits for."""
    grid = grids.Recording()
    results = support.train(config, tmp_path, *FINETUNE, "federation.staleness=2", grid=grid)

    rounds = support.rounds(tmp_path)
    assert [line.get("late") for line in rounds] == [None, None, {"site-1": 2}, None, {"site-1": 1}] * 2
    assert [len(line["sites"]) for line in rounds] == [2, 2, 3, 2, 3] * 2
    assert results["simulated_time"] == [5.5, 5.5]

    sent, replies = {}, {}
    for request, reply in zip(grid.traffic[::2], grid.traffic[1::2], strict=True):
        payload, envelope = decode(request.content)
        if envelope["round"] and len(envelope["history"]) == 1:
            sent[envelope["round"]] = payload.bundles[MODEL].tensors()["head.weight"]
            payload = decode(reply.content)[0]
            head = payload.bundles[MODEL].tensors()["head.weight"]
            replies[envelope["site"], envelope["round"]] = payload.values["examples"], head
    (images, tardy), *fresh = replies["site-1", 1], replies["site-2", 3], replies["site-3", 3]
    change = images * (tardy - sent[1]) / 3**0.5 + sum(count * (head - sent[3]) for count, head in fresh)
    torch.testing.assert_close(sent[4], sent[3] + change / rounds[2]["examples"])


def test_a_late_reply_counts_for_the_quorum(config, tmp_path, monkeypatch):
    """Site-2 comes at 1.5, in round 2, which then ends with site-3 at 2 although site-1 has stalled until 101."""
    durations = {(1, "site-2"): 1.5, (2, "site-1"): 100}
    monkeypatch.setattr(late, "duration", lambda attempt, site: durations.get((attempt.round, site), 1))
    support.train(config, tmp_path, "method.name=finetune", "tasks.count=1", *SLOW, "federation.staleness=5")

    assert [line["sites"] for line in support.rounds(tmp_path)][1:4] == [["site-2", "site-3"]] * 3


def test_waiting_takes_the_slowest_sites_time_and_changes_no_weight(config, tmp_path, punctual):
    results = support.train(config, tmp_path / "slow", *FINETUNE)
    support.train(config, tmp_path / "plain", *FINETUNE[:2], *SLOW[2:])
    support.train(config, tmp_path / "all", *FINETUNE, "federation.staleness=2", "federation.quorum=1")

    assert results["simulated_time"] == [12.5, 12.5]
    assert len({support.weights(tmp_path / name) for name in ("slow", "plain", "all")}) == 1


def test_a_reply_that_is_too_late_is_dropped_and_named(config, tmp_path, punctual, capsys):
    support.train(config, tmp_path, *FINETUNE, "federation.staleness=1")

    assert [len(line["sites"]) for line in support.rounds(tmp_path)] == [2, 2, 2, 2, 3] * 2
    assert "site-1: it is 2 rounds late, and federation.staleness is 1" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["can", pytest.param("af-fcl", marks=pytest.mark.slow)])
def test_a_run_resumes_exactly_while_a_reply_is_under_way(config, tmp_path, monkeypatch, method):
    settings = (f"method.name={method}", "tasks.count=2", *SLOW, "federation.staleness=3")
    whole = support.train(config, tmp_path / "whole", *settings)

    def stop(trainer, task, number, score, proceed=Trainer._round):
        if (task.index, number) == (1, 2):
            raise grids.Killed
        proceed(trainer, task, number, score)

    with monkeypatch.context() as patch, pytest.raises(grids.Killed):
        patch.setattr(Trainer, "_round", stop)
        support.train(config, tmp_path / "killed", *settings)
    resumed = support.resume(tmp_path / "killed")

    assert any("late" in line for line in support.rounds(tmp_path / "killed")[6:])
    assert resumed["simulated_time"] == whole["simulated_time"]
    torch.testing.assert_close(
        *(load(support.weights(tmp_path / name)) for name in ("whole", "killed")), rtol=0, atol=0
    )


class Tardy(Sites):
    """West's replies stay away until the others have begun this round."""

    until, begun = 3, 0

    def pull_messages(self, identifiers):
        envelopes = {each: decode(self.unread[each].content)[1] for each in identifiers if each in self.unread}
        self.begun = max([self.begun, *(each["round"] for each in envelopes.values())])
        held = [key for key, each in envelopes.items() if each["site"] == "west" and each["round"]]
        return super().pull_messages([key for key in envelopes if key not in held or self.begun >= self.until])


LATE = (*DEPLOYED[:3], "method.name=finetune", "training.rounds=4", "federation.staleness=2")


def test_a_deployed_site_is_not_invited_while_it_works(config, tmp_path):
    sites = Tardy(tmp_path)
    support.train(config, tmp_path / "run", *LATE, grid=sites)

    assert [line.get("late") for line in support.rounds(tmp_path / "run")] == [None, None, {"west": 2}, None]
    assert [decode(request.content)[1]["round"] for request, _ in sites.sent("west", "train")] == [1, 4]


def test_the_last_round_waits_for_a_hung_site_until_the_deadline(config, tmp_path, capsys):
    sites = Tardy(tmp_path)
    sites.until = 99
    support.train(config, tmp_path / "run", *LATE, "federation.deadline=0.5", "data.holdout=0", grid=sites)

    assert [line["sites"] for line in support.rounds(tmp_path / "run")] == [["north", "south"]] * 4
    assert "west: no reply within 0.5 s" in capsys.readouterr().err


def test_a_missed_quorum_stops_the_run(config, tmp_path):
    sites = Sites(tmp_path)
    sites.lose = lambda envelope: envelope["round"] and envelope["site"] != "north"
    with pytest.raises(FederationError, match="1 sites gave a usable reply, and the quorum is 2"):
        support.train(config, tmp_path / "run", *LATE, grid=sites)


@pytest.mark.parametrize(
    "setting", ["federation.secure_sums=true method.experts=false", "method.name=fedweit", "method.name=closed-form"]
)
def test_what_late_replies_do_not_fit_is_refused(config, setting):
    with pytest.raises(UnsupportedError, match=r"federation\.staleness"):
        load_settings(str(config), ["federation.staleness=1", *setting.split()])
