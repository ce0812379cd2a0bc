import re

import numpy as np
import pytest
import torch

from can_flower.evaluation import classification
from server_app.reports import report
from server_app.reports.comparison import write_comparison
from server_app.runs.directory import RunDirectory
from server_app.runs.results import results_of
from tests import support


@pytest.fixture
def page(reference, tmp_path, monkeypatch):
    """The reference run's report, with some of its results replaced."""

    def write(**replaced):
        monkeypatch.setattr(report, "results_of", lambda *arguments: results_of(*arguments) | replaced)
        return report.write_report(RunDirectory.open(reference), tmp_path / "page.html").read_text("utf-8")

    return write


def judged(names, labels, predicted):
    predictions = classification.Predictions(
        torch.tensor(labels), torch.tensor(predicted), torch.full((len(labels),), 0.75)
    )
    return classification.summary(predictions, names)


def rows_of(page, table):
    """The cells' text below the headings."""
    rows = re.search(f'<table id="{table}">(.*?)</table>', page, re.DOTALL)[1].split("<tr")[2:]
    return [[cell.strip() for cell in re.split("<[^>]*>", f"<tr{row}") if cell.strip()] for row in rows]


def test_the_worst_come_first_and_names_stay_text(page):
    evaluation = judged(["items", '"><i>', "cat", "dog"], [0, 0, 0, 0, 1, 1, 2, 2], [0, 0, 0, 2, 2, 2, 2, 2])
    odd = "&#34;&gt;&lt;i&gt;"

    text = page(evaluation=evaluation, temperature=1.5)

    assert rows_of(text, "confusions") == [[odd, "cat", "2", "100.0"], ["items", "cat", "1", "25.0"]]
    assert rows_of(text, "classes") == [
        [odd, "2", "0.0", "n/a"],
        ["items", "4", "75.0", "100.0"],
        ["cat", "2", "100.0", "40.0"],
    ]
    assert rows_of(text, "confusion") == [[odd, "·", "2", "·"], ["cat", "·", "2", "·"], ["items", "·", "1", "3"]]
    # Always 75% sure, and right on 5 of 8.
    assert rows_of(text, "reliability") == [["73 to 80", "8", "75.0", "62.5"]] and 'id="calibration">12.5<' in text
    assert "temperature of 1.5" in text and "<i>" not in text
    assert "are not calibrated" in page(evaluation=evaluation, temperature=None)


def test_a_thousand_classes_are_folded_and_get_no_matrix(page):
    names, labels = [f"n{label}" for label in range(1000)], list(range(1000))

    text = page(evaluation=judged(names, labels, labels[:500] + labels[:500]))

    assert [row[0] for row in rows_of(text, "classes")] == names[500:512] and "<summary>988 more" in text
    assert "The worst 200 of 500 pairs" in text and 'id="confusion"' not in text


def test_sites_gains_and_the_images_left_out(page):
    sites = {"north": {"accuracy": 90, "alone": 70}, "west": {"accuracy": None, "alone": None}}
    sites["south"] = {"accuracy": 0, "alone": 2.5}

    text = page(sites=sites, left_out={"images": 2000, "left_out": 500})

    assert rows_of(text, "sites") == [
        ["south", "0.0", "2.5", "-2.5"],
        ["north", "90.0", "70.0", "+20.0"],
        ["west", "n/a", "n/a", "n/a"],
    ]
    assert "500 of 2,000 training images (25.0%)" in " ".join(text.split())
    quiet = page(sites={"west": sites["west"]}, left_out={"images": 2000, "left_out": 0})
    assert 'id="sites"' not in quiet and 'id="left-out"' not in quiet


def test_a_run_without_test_images_shows_what_is_known(config, tmp_path):
    np.savez(tmp_path / "data.npz", **{key: each for key, each in support.arrays().items() if "test" not in key})
    overrides = f"data.path={tmp_path}/data.npz", "method.name=finetune", "training.rounds=1", "data.holdout=0"
    results = support.train(config, tmp_path / "run", *overrides)

    text = report.write_report(RunDirectory.open(tmp_path / "run"), tmp_path / "page.html").read_text("utf-8")
    write_comparison(tmp_path / "both.html", "Both", {"": {"run": [results]}})

    assert dict(re.findall(r'id="(\w+)-count">(\d+)', text)) == {"class": "6", "task": "3", "site": "3", "round": "3"}
    assert "can-flower evaluate" in text and ">n/a<" not in text and "Accuracy after each task" not in text
    assert not (tmp_path / "run/report.html").exists() and "<img" not in (tmp_path / "both.html").read_text("utf-8")
