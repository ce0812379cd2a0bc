"""Which sites may add their images of a class, given the census of all sites' counts."""

from itertools import combinations_with_replacement

import pytest
import torch

from can_flower.data.tasks import Task
from can_flower.messages.census import ClassCounts
from client_app.handlers.scores import HeldOut, pooled_cells
from strategies.federation.groups import grouped


def admitted(counts, minimum_count=5):
    """Return the counts that enter the sum, with 0 for those that wait."""
    census = ClassCounts(classes=1, minimum_count=minimum_count)
    answers = [census.check(census.histogram(torch.tensor([count]))) for count in counts]
    total = {name: sum(answer[name] for answer in answers) for name in answers[0]}
    return [count * bool(census.admitted(torch.tensor([count]), total)) for count in counts]


@pytest.mark.parametrize(
    ("counts", "entering"),
    [
        ([5, 5, 1], [5, 5, 1]),  # Each large site is left with 6.
        ([90, 4], [90, 0]),  # The large site would be left with 4.
        ([90, 4, 1], [90, 4, 1]),
        ([4, 4], [0, 0]),
        ([4, 3, 1], [0, 0, 0]),  # The first would be left with 4.
        ([4, 3, 2], [4, 3, 2]),
        ([1] * 5, [0] * 5),
        ([1] * 6, [1] * 6),
        ([5], [5]),
        ([4], [0]),
    ],
)
def test_small_holders_join_if_nobody_is_left_with_too_few(counts, entering):
    assert admitted(counts) == entering


@pytest.mark.parametrize("minimum_count", [1, 2, 5, 50])
def test_neither_the_server_nor_a_site_is_ever_left_with_too_few(minimum_count):
    sizes = sorted({0, 1, 2, minimum_count // 2, minimum_count - 1, minimum_count, minimum_count + 1})
    for counts in combinations_with_replacement(sizes, 4):
        entering = admitted(counts, minimum_count)

        for known in (0, *entering):
            assert not 0 < sum(entering) - known < minimum_count
        assert all(enters for enters, count in zip(entering, counts, strict=True) if count >= minimum_count)


def test_rare_classes_are_scored_together_within_their_task_or_not_at_all():
    task = Task([["a", "b", "c"], ["d", "e"]])
    counts = {("", name): count for name, count in {"a": 9, "b": 3, "c": 2, "d": 9, "e": 4}.items()}

    assert pooled_cells(HeldOut(counts, counts), task, 5) == {("", "b"), ("", "c")}
    assert pooled_cells(HeldOut(counts, counts | {("", "b"): 2}), task, 5) == set()  # One person is in both.


@pytest.mark.parametrize(
    ("present", "size", "groups"),
    [
        ("abcdefg", None, ["abcdefg"]),
        ("abcdefg", 3, ["abc", "defg"]),
        ("abdfg", 3, ["ab", "dfg"]),
        ("adef", 3, ["adef"]),
        ("abcg", 3, ["abcg"]),
        ("abcdefg", 8, ["abcdefg"]),
    ],
)
def test_groups_are_fixed_and_leave_no_site_alone(present, size, groups):
    assert ["".join(group) for group in grouped(list(present), list("abcdefg"), size)] == groups
