"""Labelling and reviewing: what is shown, what is written, and that it can be undone and survives a kill."""

import errno
import io
import json
import os
import shutil
from itertools import count

import numpy as np
import openpyxl
import pytest

from can_flower import load_model
from can_flower.config import DataSettings
from can_flower.data.discovery import find_split
from can_flower.data.marks import HASH
from can_flower.messages import Bundle
from client_app.guard.account import Account, Release
from client_app.web import audit
from tests import support
from tests.integration.app.conftest import contents
from tests.support.app import App


def classes_in(folder, **settings):
    """Each training picture's class as a run reads it, by its path below the folder."""
    listing = find_split(folder, "train", DataSettings(source="folders", test_share=0, **settings))
    return {path.relative_to(folder).as_posix(): name for (_, name), paths in listing.files.items() for path in paths}


def test_looking_changes_nothing_and_unknown_pictures_come_together(app, root):
    before = contents(root)

    useful, unknown = (app.get("/page/inbox", count=50, unknown=each) for each in (False, True))
    app.get("/page/review", count=5)

    pink = [f"00{number}.png" for number in range(6)]
    assert sorted(card["file"] for card in unknown["groups"][0]) == pink
    assert pink in [sorted(card["file"] for card in group) for group in useful["groups"]]
    assert {card["top"][0]["class"] for group in useful["groups"] for card in group if card["file"] > "006"} == {"blue"}
    assert contents(root) == before


def test_review_begins_with_the_wrong_label_beside_examples_of_both_classes(app, root):
    review = app.get("/page/review", count=2)

    first, paths = review["cases"][0], {each: path for path, each in app.ids("train").items()}
    assert (first["file"], review["disagreements"], review["unseen"]) == ("wrong.png", 1, 120)
    assert [(side["class"], [paths[each].parent.name for each in side["examples"]]) for side in first["sides"]] == [
        ("green", ["green"] * 3),
        ("red", ["red"] * 3),
    ]
    assert app.decide("keep", {root / "data/train/green/wrong.png": None}).is_success
    assert app.get("/page/review", count=2)["disagreements"] == 0
    assert app.undo().is_success and app.get("/page/review", count=2)["disagreements"] == 1


def test_the_next_extend_learns_a_new_class_a_correction_and_an_erasure(trained, root, app):
    assert app.decide("label", {root / f"inbox/00{number}.png": "pink" for number in range(6)}).is_success
    assert app.decide("correct", {root / "data/train/green/wrong.png": "RED"}).is_success
    assert app.decide("erase", {root / "data/train/blue/000.png": None}).is_success
    site = app.get("/page/site")
    assert site["waiting"] == {"new": 6, "corrected": 1, "erased": 1, "unlabelled": 2}
    assert site["accuracy"]["source"] == "test" and site["accuracy"]["classes"][0] == {
        "class": "blue",
        "pictures": 4,
        "right": 4,
    }

    support.extend(root / "run", f"data.path={root}/data")

    change = json.loads((root / "run/checkpoint.json").read_text())["history"][-1]
    assert (change["added"], change["corrected"], change["erased"]) == (6, 1, 1)
    assert load_model(root / "run").predict(support.pictures("pink", 1, seed=3))[0][0] == "pink"
    assert app.get("/page/site")["waiting"] == {"new": 0, "corrected": 0, "erased": 0, "unlabelled": 2}
    assert (root / "data/train/blue/000.png").exists()


def test_undo_takes_everything_back_in_turn_so_that_extend_has_nothing_to_do(app, root, capsys):
    before = contents(root / "data", root / "inbox")
    app.decide("label", {root / "inbox/000.png": "pink", root / "inbox/007.png": "blue"})
    app.decide("correct", {root / "data/train/green/wrong.png": "red"})
    app.decide("erase", {root / "data/train/blue/001.png": None})

    assert app.client.post("/page/undo", json={"number": 1}).status_code == 400
    assert [App(root / "run", root / "data", root / "inbox").undo().status_code for _ in range(3)] == [200] * 3

    assert contents(root / "data", root / "inbox") == before
    support.extend(root / "run", f"data.path={root}/data")
    assert "nothing to do" in capsys.readouterr().err and not list(root.glob("run/instructions/*/*.pixels"))


def test_no_picture_is_overwritten_on_the_way_in_or_back(app, root):
    old, new = ((root / each).read_bytes() for each in ("data/train/blue/007.png", "inbox/007.png"))

    app.decide("label", {root / "inbox/007.png": "blue"})
    assert [(root / f"data/train/blue/{name}.png").read_bytes() for name in ("007", "007-2")] == [old, new]

    (root / "inbox/007.png").write_bytes(old)
    app.undo()
    assert [(root / f"inbox/{name}.png").read_bytes() for name in ("007", "007-2")] == [old, new]


@pytest.mark.parametrize("name", ["../out", "a/b", ".hidden", "=1+1", "", " ", "NA", "x" * 201, "Thumbs.db", None])
def test_a_name_that_could_not_be_read_back_is_refused(app, root, name):
    before = contents(root)

    assert app.decide("label", {root / "inbox/000.png": name}).status_code == 400
    assert contents(root) == before


def test_a_decision_that_would_change_how_the_folder_is_read_is_taken_back(root):
    data = shutil.copytree(root / "data/train", root / "plain")
    before = contents(data, root / "inbox")

    answer = App(root / "run", data, root / "inbox").decide(
        "label", {root / "inbox/000.png": "train", root / "inbox/001.png": "test"}
    )

    assert answer.status_code == 400 and contents(data, root / "inbox") == before


def test_a_picture_that_has_changed_since_it_was_shown_is_not_labelled(app, root):
    app.settle()
    shutil.copy(root / "inbox/007.png", root / "inbox/000.png")

    assert app.decide("label", {root / "inbox/000.png": "pink"}).status_code == 409


def test_files_that_cannot_be_read_are_named_and_hold_up_no_others(app, root):
    (root / "inbox/empty.png").touch()
    (root / "inbox/broken.png").symlink_to("gone.png")
    (root / "inbox/notes.txt").touch()

    state = app.get("/page/state")

    assert (state["places"]["inbox"]["unreadable"], state["notes"]) == (
        2,
        ["Files in the inbox that are no pictures: 1."],
    )
    assert "empty.png" in state["places"]["inbox"]["faults"]
    assert sum(map(len, app.get("/page/inbox", count=50)["groups"])) == 8


def test_a_record_cannot_move_a_file_outside_the_folders(app, root):
    app.decide("label", {root / "inbox/000.png": "pink"})
    (record,) = (root / "data").glob(".*/*.json")
    record.write_text(record.read_text().replace("inbox/000.png", "run/taken.png"))

    assert "outside this site's folder" in app.undo().text and not (root / "run/taken.png").exists()


@pytest.mark.parametrize(
    ("layout", "inbox", "added", "moved"),
    [
        ("{name}/{number}.png", "a.png", "pink/a.png", "red/0.png"),
        ("{name}/train/{number}.png", "a.png", "pink/train/a.png", "red/train/0.png"),
        (
            "all/train/{name}/images/{number}.png",
            "x/a.png",
            "all/train/pink/images/a.png",
            "all/train/red/images/0.png",
        ),
        ("{name}/patient{number}/a.png", "patient9/a.png", "pink/patient9/a.png", "red/patient0/a.png"),
        ("patient{number}/{name}/a.png", "patient9/a.png", "patient9/pink/a.png", "patient0/red/a.png"),
    ],
)
def test_pictures_are_filed_as_the_folder_has_its_own(trained, tmp_path, layout, inbox, added, moved):
    data, files = (
        tmp_path / "data",
        [layout.format(name=name, number=number) for number, name in enumerate(["blue", "blue", "Green"])],
    )
    for path in (*(data / each for each in files), tmp_path / "inbox" / inbox):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(trained / "inbox/000.png", path)
    app = App(trained / "run", data, tmp_path / "inbox")

    assert app.decide("label", {tmp_path / "inbox" / inbox: "pink"}).is_success
    assert app.decide("correct", {data / files[0]: "red"}).is_success
    assert app.decide("correct", {data / files[1]: "green"}).is_success

    found = classes_in(data)
    assert (found[added], found[moved], len(found), len(set(found.values()))) == ("pink", "red", 4, 3)


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def site_with_table(trained, root, name, content):
    for path in ("data/images/a.png", "data/images/b.png", "data/images/c.png", "inbox/A.png"):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes((trained / "inbox/000.png").read_bytes() + path.encode())
    (root / "data" / name).write_bytes(content)
    return App(trained / "run", root / "data", root / "inbox")


TABLES = [
    (
        "labels.csv",
        '\ufefffile;label;note\r\na.png;blue;"two\nlines"\r\nb.png;  blue;\r\nc.png;Red;x'.encode(),
        '\ufefffile;label;note\r\na.png;Red;"two\nlines"\r\nb.png;  blue;\r\nc.png;Red;x\r\n'.encode()
        + b'A-2.png;"new; ""x""";\r\n',
    ),
    (
        "labels.tsv",
        "split\tpath\tclass\ntrain\timages/a.png\tblue\ntrain\timages/b.png\tred\ntest\timages/c.png\tred\n".encode(
            "utf-16"
        ),
        (
            "split\tpath\tclass\ntrain\timages/a.png\tred\ntrain\timages/b.png\tred\ntest\timages/c.png\tred\n"
            'train\timages/A-2.png\t"new; ""x"""\n'
        ).encode("utf-16"),
    ),
    (
        "metadata.jsonl",
        b'{"file_name":"a.png","label":"blue","n":1}\n{"file_name":"b.png","label":"blue"}\n',
        b'{"file_name": "a.png", "label": "red", "n": 1}\n{"file_name":"b.png","label":"blue"}\n'
        b'{"file_name": "A-2.png", "label": "new; \\"x\\""}\n',
    ),
    ("labels.xlsx", workbook(["file", "label"], ["a.png", "blue"], ["b.png", "blue"]), None),
]


@pytest.mark.parametrize(("name", "before", "after"), TABLES, ids=[name for name, *_ in TABLES])
def test_a_table_changes_only_in_the_decided_cells_and_undo_gives_its_bytes_back(
    trained, tmp_path, name, before, after
):
    app, data = site_with_table(trained, tmp_path, name, before), tmp_path / "data"
    files = contents(tmp_path)

    assert app.decide("correct", {data / "images/a.png": "red"}).is_success
    assert app.decide("label", {tmp_path / "inbox/A.png": 'new; "x"'}).is_success

    found = classes_in(data)
    assert (found["images/a.png"].lower(), found["images/A-2.png"]) == ("red", 'new; "x"')
    assert after is None or (data / name).read_bytes() == after
    assert app.undo().is_success and app.undo().is_success and contents(tmp_path) == files


def test_a_one_hot_row_is_copied_from_its_new_class(trained, tmp_path):
    app = site_with_table(trained, tmp_path, "labels.csv", b"image,blue,red\na,1,0\nb,1,0\nc,0,1.0\n")

    assert app.decide("correct", {tmp_path / "data/images/a.png": "red"}).is_success
    assert "Add a first row" in app.decide("label", {tmp_path / "inbox/A.png": "pink"}).text
    assert (tmp_path / "data/labels.csv").read_bytes() == b"image,blue,red\na,0,1.0\nb,1,0\nc,0,1.0\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.json", b'[{"file": "a.png", "label": "blue"}, {"file": "b.png", "label": "red"}]'),
        ("labels.xlsx", workbook(["file", "label", "n"], ["a.png", "blue", "=1+1"], ["b.png", "red"])),
    ],
    ids=["JSON", "formulas"],
)
def test_a_table_that_could_be_spoilt_is_left_alone(trained, tmp_path, name, content):
    app = site_with_table(trained, tmp_path, name, content)
    before = contents(tmp_path)

    assert "save it as CSV" in app.decide("label", {tmp_path / "inbox/A.png": "red"}).text
    assert contents(tmp_path) == before


def test_undo_does_not_overwrite_a_table_that_its_owner_has_edited_since(trained, tmp_path):
    app, table = site_with_table(trained, tmp_path, *TABLES[0][:2]), tmp_path / "data/labels.csv"
    app.decide("label", {tmp_path / "inbox/A.png": "red"})
    table.write_bytes(edited := table.read_bytes().replace(b"two", b"three"))

    assert "cannot be undone" in app.undo().text and table.read_bytes() == edited


class Killed(BaseException):
    pass


@pytest.mark.parametrize("across_disks", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("action", ["decide", "undo"])
def test_a_kill_at_any_file_operation_leaves_a_decision_made_or_not(
    trained, tmp_path, monkeypatch, across_disks, action
):
    outcomes = set()
    for kill_at in count():
        root, steps = tmp_path / str(kill_at), count()
        app = site_with_table(trained, root, *TABLES[0][:2])
        (root / "inbox/d.png").write_bytes((trained / "inbox/001.png").read_bytes())
        labels = {root / "inbox/A.png": "pink", root / "inbox/d.png": "red"}
        before, ids = contents(root), app.ids("inbox")
        decided = {ids[path]: name for path, name in labels.items()}
        if action == "undo":
            app.desk.decide("label", decided)

        def mortal(name, steps=steps, kill_at=kill_at):
            def operation(*arguments, real=getattr(os, name), **options):  # noqa: B008
                if next(steps) >= kill_at:
                    raise Killed
                if name == "rename" and across_disks:
                    raise OSError(errno.EXDEV, "another disk")
                return real(*arguments, **options)

            return operation

        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink", "fsync"):
                patch.setattr(os, name, mortal(name))
            try:
                app.desk.undo(1) if action == "undo" else app.desk.decide("label", decided)
                break
            except Killed:
                pass

        pictures = [content for path, content in before.items() if path.suffix == ".png"]
        assert set(pictures) <= set(contents(root).values()), "no picture is lost, even before the next start"
        outcomes.add(is_made := bool(App(trained / "run", root / "data", root / "inbox").get("/page/state")["last"]))
        if is_made:
            assert {"images/A-2.png": "pink", "images/d.png": "Red"}.items() <= classes_in(root / "data").items()
            assert not list((root / "inbox").glob("[!.]*"))
        else:
            assert contents(root) == before
    assert outcomes == {False, True}


def test_the_audit_log_is_put_in_words(tmp_path):
    sent = {"kind": "query.exchange", "exchange": "moments", "held": {}, "masked": True, "bytes": 1_500_000}
    lines = [sent, sent, {"kind": "train", "refused": "no.", "bytes": 3}, {"kind": "model", "classes": 3}]
    text = "".join(json.dumps({"time": str(time)} | line) + "\n" for time, line in enumerate(lines))
    (log := tmp_path / "audit.jsonl").write_text(f'{text}{{"time": "4", "ki')

    assert [tuple(each.values()) for each in audit.in_words(log)] == [
        ("3", "Received a model with 3 classes.", ""),
        ("2", "Refused a request of the server, because no.", ""),
        (
            "1",
            "Sent sums over its pictures' features, masked so that the server sees only the total.",
            "2 times, 3 MB",
        ),
    ]


def test_the_budget_is_that_of_the_picture_which_has_paid_most(tmp_path):
    account = Account(tmp_path)
    for name, (cost, pictures) in {"a": (1, [b"1", b"2"]), "b": (2, [b"2"]), "c": (2.5, [b"3"])}.items():
        account.note_images(name, np.array(pictures, HASH))
        account.store(name, Release(run="", stage="", reading="", cells=[], cost=cost), Bundle(b""))

    assert Account(tmp_path).most_spent_on_an_image() == 1 + 2
