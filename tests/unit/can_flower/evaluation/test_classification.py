import json

import pytest
import torch

from can_flower.evaluation import classification

NAMES = ["ant", "bee", "cat", "dog"]
LABELS = torch.tensor([0, 0, 0, 1, 2])
PROBABILITIES = torch.tensor(
    [[1, 0, 0, 0], [0.95, 0.05, 0, 0], [0.25, 0.75, 0, 0], [0.25, 0.75, 0, 0], [0.25, 0.5, 0, 0.25]],
    dtype=torch.float64,
)


def from_predictions(batches):
    return classification.summary(classification.joined(batches), NAMES)


def from_sums(batches):
    parts = [classification.sums(batch, len(NAMES)) for batch in [classification.joined([]), *batches]]
    return classification.summary_of_sums({key: sum(part[key] for part in parts) for key in parts[0]}, NAMES)


@pytest.mark.parametrize("summarise", [from_predictions, from_sums])
def test_five_images_in_two_batches(summarise):
    summary = summarise(list(map(classification.top_predictions, LABELS.split(3), PROBABILITIES.split(3))))

    assert (summary["images"], summary["accuracy"]) == (5, 60)
    assert summary["confusion"] == {"ant": {"ant": 2, "bee": 1}, "bee": {"bee": 1}, "cat": {"bee": 1}}
    assert summary["classes"] == {
        "ant": {"images": 3, "recall": 200 / 3, "precision": 100},
        "bee": {"images": 1, "recall": 100, "precision": 100 / 3},
        "cat": {"images": 1, "recall": 0, "precision": None},
        "dog": {"images": 0, "recall": None, "precision": None},
    }
    # 0.5 falls in bin 7, 0.75 twice in bin 11, and 0.95 and 1 in bin 14. Their hits are 0, 1 and 2.
    filled = {index: row for index, row in enumerate(summary["bins"]) if row["images"]}
    assert filled == {
        7: {"images": 1, "accuracy": 0, "confidence": 50},
        11: {"images": 2, "accuracy": 50, "confidence": 75},
        14: {"images": 2, "accuracy": 100, "confidence": pytest.approx(97.5)},
    }
    # Too sure and too shy do not cancel: (|0 − 0.5| + |1 − 1.5| + |2 − 1.95|) / 5, where the means differ by 19.
    assert summary["calibration_error"] == pytest.approx(21) and summary["confidence"] == pytest.approx(79)


@pytest.mark.parametrize("summarise", [from_predictions, from_sums])
def test_no_images_give_no_figures(summarise):
    summary = summarise([])

    assert [summary[key] for key in ("images", "accuracy", "calibration_error", "confusion")] == [0, None, None, {}]


def test_a_model_that_answers_nan_still_gives_json():
    summary = from_predictions([classification.top_predictions(torch.tensor([1]), torch.full((1, 4), torch.nan))])

    assert json.loads(json.dumps(summary, allow_nan=False))["confidence"] == 0


def test_predictions_need_no_square_of_the_classes():
    names = [str(label) for label in range(200_000)]  # The square would take 320 GB.
    predictions = classification.Predictions(
        torch.tensor([199_999, 5]), torch.tensor([199_998, 5]), torch.tensor([0.5, 0.5])
    )

    assert classification.summary(predictions, names)["confusion"] == {"5": {"5": 1}, "199999": {"199998": 1}}
