"""Whole runs on lesions whose labels say nothing of their pictures. Only a leak can score above chance."""

import pytest

from client_app.site.images import PartitionImages
from tests import support
from tests.support import shots
from tests.support.scans import write_scan

LESIONS = 120
METHOD = "method.name=closed-form tasks.count=1"


def write(root, hint):
    rows = ["file,label,lesion_id"]
    for lesion, shot, label, pixels in shots.lesions(LESIONS, 3):
        name = f"{lesion * 3 + shot}.png"
        rows.append(f"{name},{label},L{lesion}")
        if hint == "PatientID":
            write_scan(root / label / f"IM{len(rows)}", pixels[..., 0].copy(), PatientID=f"L{lesion}")
        else:
            shots.save(root / {"column": "images", "folders": f"{label}/L{lesion}", "none": label}[hint] / name, pixels)
    if hint == "column":
        (root / "labels.csv").write_text("\n".join(rows))
    return root


def accuracy(config, tmp_path, *overrides):
    out = tmp_path / f"run{len(overrides)}"
    return support.train(config, out, f"data.path={tmp_path}/data", *METHOD.split(), *overrides)["final_accuracy"]


@pytest.mark.parametrize(
    ("hint", "said"),
    [
        ("column", "by the column 'lesion_id'"),
        ("folders", "by folder"),
        ("PatientID", "by DICOM's PatientID"),
        ("none", "240 of 360 pictures without a group are near copies"),
    ],
)
def test_accuracy_is_within_noise_of_chance(config, tmp_path, capsys, hint, said):
    write(tmp_path / "data", hint)

    # Some 48 lesions are scored, so the deviation is 7 points.
    assert 30 < accuracy(config, tmp_path, "data.test_share=0.4", f"data.separate_copies={hint == 'none'}") < 70
    assert said in capsys.readouterr().err


def test_held_out_pictures_score_by_chance_too_and_without_the_search_far_higher(config, tmp_path):
    write(tmp_path / "data", "none")
    holdout = ["data.test_share=0", "data.holdout=0.3"]

    assert 28 < accuracy(config, tmp_path, *holdout) < 72
    assert accuracy(config, tmp_path, *holdout, "data.separate_copies=false") > 85


def test_a_lesion_is_at_one_simulated_site_whether_it_is_learnt_or_held_out(config, tmp_path, monkeypatch):
    write(tmp_path / "data", "column")
    seen, select = {}, PartitionImages._of_own_groups

    def noting(images, rows, groups):
        own = select(images, rows, groups)
        for row in own:
            seen.setdefault(groups[row], set()).add((images.index, images._is_held_out()[row]))
        return own

    monkeypatch.setattr(PartitionImages, "_of_own_groups", noting)
    accuracy(config, tmp_path, "data.test_share=0", "data.holdout=0.3")

    assert len(seen) == LESIONS and {len(places) for places in seen.values()} == {1}
    assert len(set.union(*seen.values())) > 3
