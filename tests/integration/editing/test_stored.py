"""A stored run with calibration, shares, site folders, a renaming, a dropped class and something to undo.

Never write the fixture again: it stands for runs that users already have.
"""

import json
import shutil

from can_flower import load_model
from tests import support


def test_it_verifies_predicts_undoes_withdraws_and_extends(tmp_path, command):
    run = shutil.copytree(support.ROOT / "tests/stored/mended-1", tmp_path / "run")
    assert "No damage" in command("verify", run)
    model = load_model(run)
    assert model.predict(support.pictures("red", 1, seed=9))[0][0] == "rot" and "grey" not in model.classes
    assert (
        model.threshold == json.loads((run / "checkpoint.json").read_text())["values"]["model/calibration"]["threshold"]
    )
    assert min(model.novelty(support.pictures("yellow", 3))) > max(model.novelty(support.pictures("red", 3)))

    command("undo", run)
    assert load_model(run).classes == ["blue", "green", "grey", "pink", "rot"]
    command("withdraw", run, "west")
    support.write_folders(tmp_path / "sites/north", ["red", "green", "yellow"], train=30, seed=0)
    results = support.extend(run, f"data.path={tmp_path}/sites")

    assert results["tasks"][-1] == ["yellow"]  # The site has taught the run its red and green pictures already.
    assert load_model(run).classes == ["blue", "green", "grey", "rot", "yellow"]
