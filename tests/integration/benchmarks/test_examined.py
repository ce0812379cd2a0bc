"""The measures by which benchmarks.navigation judges experts and budgets."""

import torch

from benchmarks.examined import agreement, scores_by_class


def test_naming_a_class_too_often_raises_its_recall_but_not_its_f1():
    # Class 0 is named four times for its one image: F1 = 2·1 / (1 + 4). Class 1 is found once in four: 2·1 / (4 + 1).
    scores = scores_by_class(torch.tensor([0, 0, 0, 0, 1]), torch.tensor([0, 1, 1, 1, 1]), classes=2)

    assert scores["recall"].tolist() == [100, 25] and scores["F1"].tolist() == [40, 40]


def test_each_pair_of_tasks_is_ordered_alike_or_not_or_tied():
    assert agreement([1, 3, 2], [5, 6, 5]) == [100, 50, 100]
    assert agreement([1, 2], [2, 1]) == [0]
