"""The processes that help an in-process run."""

from types import SimpleNamespace

import psutil
import pytest
from flwr.app import Message

from benchmarks.federation import wait_for
from can_flower.hosting import flower
from can_flower.messages import Payload, decode, encode
from can_flower.training import compute
from server_app.runtimes import crew, in_process
from server_app.settings.reading import build
from tests import support


def test_a_helper_changes_no_weight_even_if_it_dies_in_a_message(config, reference, tmp_path, monkeypatch, capsys):
    answered, ask, before = [], crew.Crew._ask, set(psutil.Process().children())

    def ask_and_then_die(self, connection, message):
        if len(answered) == 3:
            helper.kill()
        answered.append(ask(self, connection, message))
        return answered[-1]

    class Patient(in_process.CrewGrid):
        """In training, it waits until the helper has taken a message too."""

        def deliver(self, message):
            if message.metadata.message_type == "train":
                wait_for(lambda: not self.crew._waiting or helper.status() == psutil.STATUS_ZOMBIE, "the helper")
            return super().deliver(message)

    monkeypatch.setattr(crew.Crew, "_ask", ask_and_then_die)
    grid = Patient(1)
    (helper,) = set(psutil.Process().children()) - before

    support.train(config, tmp_path, grid=grid)
    grid.crew.dismiss()

    assert len(answered) == 3 and not any(reply.has_error() for reply in answered)
    assert capsys.readouterr().err.count("has died") == 1
    assert support.weights(tmp_path) == support.weights(reference)


def test_a_run_has_helpers_by_default_and_leaves_none(config, tmp_path, monkeypatch, capsys):
    before, seen, deliver = set(psutil.Process().children()), set(), in_process.InProcessGrid.deliver

    def look(self, message):
        seen.update(set(psutil.Process().children()) - before)
        return deliver(self, message)

    monkeypatch.setattr(compute, "available_cores", lambda: 2)
    monkeypatch.setattr(crew, "HELPER_BYTES", 1)
    monkeypatch.setattr(in_process.InProcessGrid, "deliver", look)

    support.train(config, tmp_path, "training.threads=null", "method.name=finetune", "tasks.count=1")

    assert len(seen) == 1 and not seen.pop().is_running()
    assert "has died" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "gigabytes", "helpers"),
    [
        ({}, (64, 64), 4),  # Five sites of three threads.
        ({"federation.sites": 50}, (64, 64), 15),
        ({"federation.sites": 50}, (7, 64), 3),
        ({"federation.sites": 50}, (64, 7), 2),  # The run itself is left as much as a helper.
        ({"federation.sites": 1}, (64, 64), 0),
        ({"training.threads": 1}, (64, 64), 0),
        ({"method.name": "tests.released.probe:SERVER_HALF"}, (64, 64), 0),
    ],
    ids=str,
)
def test_helpers_fill_sixteen_cores_as_far_as_memory_allows(monkeypatch, overrides, gigabytes, helpers):
    monkeypatch.setattr(compute, "available_cores", lambda: 16)
    free, limit = gigabytes
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free * 2**30))
    monkeypatch.setattr(crew, "memory_limit", lambda: limit * 2**30)
    settings = build([{"federation.sites": 5} | overrides])

    assert crew.helper_count(settings, support.CPU) == helpers


def test_after_a_tasks_first_round_the_largest_site_gets_its_message_first(config, tmp_path):
    rounds = {1: [], 2: []}

    class Watching(in_process.InProcessGrid):
        def deliver(self, message):
            reply, envelope = super().deliver(message), decode(message.content)[1]
            if envelope["round"]:
                rounds[envelope["round"]].append(decode(reply.content)[0].values["examples"])
            return reply

    support.train(config, tmp_path, "method.name=finetune", "tasks.count=1", grid=Watching())

    assert rounds[1] != rounds[2] == sorted(rounds[1], reverse=True)


def test_replies_that_are_not_wanted_yet_do_not_pile_up():
    flower.allow_messages()
    team = crew.Crew(0, {})
    for site in "abcd":
        team.add(site, Message(encode(Payload(), {}), 2, "query.exchange"))

    assert team.next_own(["a"])[0] == "a"
    assert team._take()[0] == "b"  # As a helper would.
    team.hand_in("b", None)
    assert team._take() is None
