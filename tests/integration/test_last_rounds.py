"""The survey's measure: the mean accuracy over the last task's final rounds."""

import pytest

from server_app.training import runner
from tests import support
from tests.integration.test_resume import Dying, Killed

SETTINGS = ("method.name=lwf", "tasks.count=2", "training.rounds=3")


def test_the_last_round_alone_has_the_final_accuracy_and_scoring_changes_no_weight(config, tmp_path):
    plain = support.train(config, tmp_path / "plain", *SETTINGS)
    scored = support.train(config, tmp_path / "scored", *SETTINGS, "report.last_rounds=1")

    assert (plain["last_rounds_accuracy"], scored["last_rounds_accuracy"]) == (None, plain["final_accuracy"])
    assert support.weights(tmp_path / "scored") == support.weights(tmp_path / "plain")


def test_each_of_the_last_rounds_counts_once_across_a_resume(config, tmp_path, monkeypatch):
    accuracies = iter([10, 40])
    monkeypatch.setattr(runner, "accuracy_of", lambda tally: next(accuracies))
    with pytest.raises(Killed):
        support.train(config, tmp_path, *SETTINGS, "report.last_rounds=2", grid=Dying(task=2, round=3))

    assert support.resume(tmp_path)["last_rounds_accuracy"] == 25


def test_a_head_that_is_solved_at_the_end_has_no_such_figure(config, tmp_path, capsys):
    results = support.train(config, tmp_path, *SETTINGS, "method.head=gaussian", "report.last_rounds=2")

    assert results["last_rounds_accuracy"] is None and "No round is scored" in capsys.readouterr().err
