"""A sum over sites holds one site's answer at a time."""

import pytest
import torch

from can_flower import console
from can_flower.messages.exchange import Exchange, Expected, Reveals
from tests.support.made_up import doubles, strategy_among

SITES = ["north", "south", "west"]
EVENTS = []


class Number(Exchange):
    name = "number"
    combine = "sum"
    reveals = Reveals.SCORES
    with_model = False

    def layout(self):
        return {"value": Expected((1,), torch.float64)}

    def read(self, reply):
        answer = super().read(reply)
        EVENTS.append(f"read {answer['value'].item():g}")
        return answer


def sites_of(values, **overrides):
    def answer(site, *_):
        EVENTS.append(site)
        return doubles(value=[values[SITES.index(site)]])

    EVENTS.clear()
    return strategy_among(SITES, [["a"]], answer, declaring=[Number], **overrides).sites


def test_each_answer_is_added_before_the_next_is_fetched():
    assert sites_of([1, 2, 4]).total(Number())["value"].item() == 7
    assert EVENTS == ["north", "read 1", "south", "read 2", "west", "read 4"]


@pytest.mark.parametrize(("north_comes", "total"), [(True, 0), (False, 1)])
def test_a_slow_first_site_neither_loses_the_others_nor_changes_the_order(north_comes, total):
    # 1 + 2⁶⁰ − 2⁶⁰ is 0 in float64, and 1 if north's answer is added last.
    sites = sites_of([1, 2**60, -(2**60)] if north_comes else [5, 3, -2], **{"federation.deadline": 0.4})
    grid = sites.roster.delivery.grid
    pull = grid.pull_messages

    def north_last(identifiers):
        others = [each for each in identifiers if grid.unread[each].metadata.dst_node_id != 2]
        return pull(identifiers if north_comes and "west" in EVENTS else others)

    grid.pull_messages = north_last

    assert sites.total(Number())["value"].item() == total
    assert EVENTS[:2] == ["south", "west"]


def test_a_log_shows_how_many_sites_are_done_and_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(console, "SECONDS_BETWEEN_LINES", -1)

    sites_of([1, 2, 4]).total(Number())

    lines = capsys.readouterr().err.splitlines()[len(SITES) :]
    assert [line.split(",")[0] for line in lines] == ["Sites' number: 1/3", "Sites' number: 2/3"]
    assert all(line.endswith(" s left") for line in lines)


def test_a_terminal_has_a_bar_for_each_of_two_nested_loops(monkeypatch):
    monkeypatch.setattr(console.console, "_force_terminal", True)

    bars = [len(console._bars.tasks) for _ in console.track("ab", "Outer") for _ in console.track("c", "Inner")]

    assert bars == [2, 2] and not console._bars.live.is_started
