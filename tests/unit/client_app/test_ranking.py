import torch

from client_app.web import ranking

NONE = torch.empty(0, 2)


def at(*degrees):
    angles = torch.tensor(degrees).deg2rad()
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def test_lead_and_doubt_are_gaps_between_logits():
    logits = torch.tensor([[5.0, 2, 4], [5, 2, 4]])

    assert ranking.lead(logits).tolist() == [1, 1]
    assert [each.tolist() for each in ranking.doubt(logits, torch.tensor([0, 1]))] == [[-1, 3], [2, 0]]


def test_the_least_sure_come_first_unless_one_like_them_has_come_or_is_labelled():
    # From the least sure, they score 0.75, 0.5, 0.25 and 0. A twin of an earlier picture loses 0.5.
    embeddings, leads, known = at(0.0, 0, 180, 180), torch.tensor([1.0, 2, 3, 4]), torch.zeros(4, dtype=torch.bool)

    assert ranking.most_useful(embeddings, leads, torch.zeros(4), known, NONE, 9) == [[0], [2], [1], [3]]
    assert ranking.most_useful(at(0.0, 180, 0, 180), leads, torch.zeros(4), known, at(0.0), 1) == [[1]]


def test_unknown_pictures_that_are_nearer_to_each_other_than_to_a_class_are_a_group():
    # A novelty of 0.1 is an angle of 26 degrees. The last picture is near the first, but is known.
    embeddings, novelty = at(0.0, 90, 100, 115, 5), torch.tensor([0.1, 0.1, 0.1, 0.1, 0.01])

    groups = ranking.unknown_groups(embeddings, novelty, novelty > 0.05, 9)

    assert [sorted(group) for group in groups] == [[1, 2, 3], [0]]
