import torch

from can_flower.data.tasks import Task
from can_flower.evaluation import scoring
from can_flower.evaluation.scoring import CellFeatures, score


def test_few_logits_are_held_at_once_and_an_image_of_two_tasks_is_judged_once(monkeypatch):
    monkeypatch.setattr(scoring, "LOGITS_AT_ONCE", 4)
    cells = {("", "a"): CellFeatures(torch.tensor([[1.0, 0]] * 3), 7), ("", "b"): CellFeatures(torch.eye(2), 20)}
    sizes = []

    def head(features):
        sizes.append(features.numel())
        return features

    scores = score(cells, head, torch.nn.Softmax(1), Task([["a"], ["a", "b"]]), 1)

    assert max(sizes) == 4 and scores.checksums.tolist() == [7, 27]
    assert scores.tally[:2].tolist() == [[3, 5, 5], [3, 4, 4]]
    assert scores.predictions.labels.tolist() == [0, 0, 0, 1, 1] and scores.predictions.predicted.tolist() == [
        0,
        0,
        0,
        0,
        1,
    ]
