import pytest

from can_flower.evaluation import metrics


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([[80], [75, 50], [70, 45, 40]], 7.5),  # (80 − 70 + 50 − 45) / 2
        ([[80], [60, 70]], 20),
        ([[50], [90, 50], [60, 60, 0]], 10),  # The best counts, not the first: (90 − 60 + 50 − 60) / 2.
        ([[80]], None),
        ([[80], [None, 70]], None),
    ],
)
def test_forgetting(rows, expected):
    assert metrics.forgetting(rows) == expected


def test_accuracy_is_over_images_and_not_a_mean_of_classes():
    # 90 of 90 and 0 of 10 is 90%, where the classes' mean is 50%.
    assert metrics.accuracy([90, 0], [90, 10], [0, 1]) == 90


def test_a_figure_without_images_is_absent():
    assert metrics.accuracy([0, 3], [0, 4], [0]) is None
    assert metrics.mean([50, None]) is None
    assert metrics.mean([50, 70]) == 60


def test_figures_on_other_test_images_do_not_count_as_forgetting():
    rows = [[90], [70, 80], [60, 50, 99]]

    assert metrics.forgetting(rows, [["a"], ["b", "c"], ["b", "c", "d"]]) == (10 + 30) / 2
    assert metrics.forgetting(rows, [["a"], ["a", "c"], ["b", "c", "d"]]) is None
