import csv
import io
import json
import os
import re
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from can_flower import load_model
from can_flower.methods.table import METHODS
from server_app.cli.main import execute
from server_app.sweeps import running
from tests import support

ODD_NAMES = ["<b>bold", "=1+1", "a, b", "[red] $x^$ 猫"]


def call(capsys, *arguments):
    code = execute([str(argument) for argument in arguments])
    return code, *capsys.readouterr()


@pytest.fixture(scope="module")
def odd(config, tmp_path_factory):
    """A finished run on folders whose class names mean something to HTML, spreadsheets, rich or matplotlib."""
    root = tmp_path_factory.mktemp("odd")
    for name, colour in zip(ODD_NAMES, support.COLOURS, strict=False):
        support.write_class(root / "data/train" / name, support.pictures(colour, 20))
        support.write_class(root / "data/Test" / name, support.pictures(colour, 3, seed=1))
    support.train(config, root / "run", f"data.path={root}/data", "tasks.count=2", "report.tensorboard=true")
    return root


def test_methods_lists_each_name_first(capsys):
    assert [line.split()[0] for line in call(capsys, "methods")[1].splitlines()] == list(METHODS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run demo training.round=3", "training.rounds"),
        ("run --runtime in-process seed=x", "seed"),
        ("run cifar100-mino", "cifar100-mini"),
        ("run training.device=cuda:99", "GPUs are visible"),
        ("run cifar100-5", "data.download=true"),
        ("resume .", "not a run directory"),
        ("extend nowhere data.path=x", "not a run directory"),
        ("predict . a.png", "model.safetensors"),
        ("report .", "not a run directory"),
        ("check .", "no train/ folder"),
        ("", "Missing command"),
        ("train", "'train'"),
        ("run --runtime local", "in-process"),
        ("run --runtime ray --federation kits", "cannot go with --federation"),
        ("export .", "--onnx"),
        ("sweep mini --out runs --seeds 0 one", "'one'"),
        ("sweep mini --only --out runs", "--out"),
        ("verify . --quick", "--quick"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(capsys, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)

    code, output, errors = call(capsys, *arguments.split())

    assert (code, output, errors.count("\n")) == (2, "", 1)
    assert message in errors
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_help_and_version_load_neither_torch_nor_flower():
    script = (
        "import sys; from server_app.cli.main import execute;"
        "codes = [execute(line.split()) for line in ('-h', 'run --help', 'federation init --help', '--version')];"
        "print(codes, *{'torch', 'flwr'} & sys.modules.keys())"
    )

    printed = subprocess.check_output([sys.executable, "-c", script], cwd=support.ROOT, text=True)

    assert printed.splitlines()[-2:] == [f"can-flower {version('can-flower')}", "[0, 0, 0, 0]"]


def test_options_and_overrides_come_in_any_order_and_a_list_ends_at_the_next_option(monkeypatch, capsys):
    sweeps = []
    monkeypatch.setattr(running, "run_sweep", lambda sweep, out, jobs: sweeps.append((sweep, out.name, jobs)))
    line = ["--only", "CAN", "FedLwF", "5 tasks, IID", "--preset=demo", "table-1", "training.rounds=3"]
    line += ["--seeds", "4", "7", "--out", "quick", "training.epochs=5", "--jobs", "2"]

    assert call(capsys, "sweep", *line)[0] == 0

    ((sweep, out, jobs),) = sweeps
    assert (sorted(sweep.methods), sweep.settings, out, jobs) == (["CAN", "FedLwF"], ["5 tasks, IID"], "quick", 2)
    chosen = [trial.settings for trial in sweep.trials]
    assert {(each.seed, each.training.rounds, each.training.epochs) for each in chosen} == {(4, 3, 5), (7, 3, 5)}


def test_a_failed_run_exits_with_1(capsys, config, tmp_path):
    arguments = ["training.lr=1e30", "--runtime", "in-process", "training.clip=null", "--out", tmp_path]

    assert call(capsys, "run", config, *arguments)[0] == 1


def test_predict_writes_csv_in_which_names_stay_text(capsys, odd, monkeypatch):
    monkeypatch.chdir(odd / "data/Test")

    code, output, _ = call(capsys, "predict", odd / "run", "=1+1/000.png", "a, b")

    header, *rows = csv.reader(io.StringIO(output))
    assert (code, header) == (0, ["path", "class", "probability"])
    assert [row[0] for row in rows] == ["'=1+1/000.png", "a, b/000.png", "a, b/001.png", "a, b/002.png"]
    assert {row[1] for row in rows} <= {"<b>bold", "'=1+1", "a, b", "[red] $x^$ 猫"}
    assert all(0.25 <= float(row[2]) <= 1 for row in rows)


def test_predict_agrees_with_the_evaluator(reference):
    content = support.arrays()

    answers = load_model(reference).predict(content["x_test"])

    right = sum(
        name == content["class_names"][label] for (name, _), label in zip(answers, content["y_test"], strict=True)
    )
    assert 100 * right / 60 == pytest.approx(support.results(reference)["final_accuracy"])


def test_predict_skips_a_broken_file_in_a_folder_but_fails_for_one_that_was_named(capsys, reference, tmp_path):
    support.write_class(tmp_path, support.pictures("red", 1))
    (tmp_path / "broken.png").touch()

    for place, expected in [(tmp_path, 0), (tmp_path / "broken.png", 2), (tmp_path / "absent.png", 2)]:
        code, _, errors = call(capsys, "predict", reference, place)
        assert code == expected
        assert re.search("broken.png|absent.png", errors)


def test_onnxruntime_gives_the_classes_of_predict_on_200_images(capsys, config, tmp_path):
    support.train(config, tmp_path / "run", "method.name=joint", "training.rounds=8")
    random = np.random.default_rng(0)
    images = [support.pictures(name, 1, seed, 40)[0] for seed in range(34) for name in support.COLOURS][:200]
    images = [image[: random.integers(4, 40), : random.integers(4, 40)] for image in images]
    support.write_class(tmp_path / "images", images)

    assert call(capsys, "export", tmp_path / "run", "--onnx", tmp_path / "model.onnx")[0] == 0
    rows = list(csv.DictReader(io.StringIO(call(capsys, "predict", tmp_path / "run", tmp_path / "images")[1])))

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    outputs = [session.run(None, {"images": np.asarray(Image.open(row["path"]))[None]})[0][0] for row in rows]
    assert len(rows) == 200 and len({row["class"] for row in rows}) == 6
    assert [classes[output.argmax()] for output in outputs] == [row["class"] for row in rows]
    assert [output.max() for output in outputs] == pytest.approx([float(row["probability"]) for row in rows], abs=0.01)
    assert str(support.ROOT) not in str(onnx.load(tmp_path / "model.onnx").graph.node)


def test_check_counts_classes_and_names_what_it_skips(capsys, tmp_path):
    support.write_folders(tmp_path, ["<b>", "cat"], train=3, test=0)
    support.write_class(tmp_path / "val/cat", support.pictures("cat", 2, seed=1))
    for name in ("cat/empty.jpg", "cat/phone.HEIC", "stray.png"):
        (tmp_path / "train" / name).touch()

    code, output, _ = call(capsys, "check", tmp_path)

    assert code == 0
    assert [line.split() for line in output.splitlines()[1:3]] == [["3", "0", "<b>"], ["3", "2", "cat"]]
    for part in ("empty.jpg", "phone.HEIC", "stray.png: not inside", "3 skipped", "No test images of <b>"):
        assert part in output
    (tmp_path / "val/cat").rename(tmp_path / "val/Cat")
    assert call(capsys, "check", tmp_path)[1].splitlines()[:4] == output.splitlines()[:4]


def test_check_and_evaluate_take_the_settings_that_say_how_to_read_a_folder(config, capsys, tmp_path):
    support.write_class(tmp_path / "data/images", [*support.pictures("red", 20), *support.pictures("green", 20)])
    rows = [f"{number:03}.png,{('red', 'green')[number // 20]},{'xy'[number % 2]}" for number in range(40)]
    (tmp_path / "data/tags.csv").write_text("\n".join(["file,colour,mood", *rows]))
    data, run = tmp_path / "data", tmp_path / "run"

    code, _, error = call(capsys, "check", data)
    assert code == 2 and "Set data.label=COLUMN" in error
    assert "files in 'file', classes in 'colour'" in call(capsys, "check", data, "data.label=colour")[1]
    assert call(capsys, "check", data, "training.rounds=1")[0] == 2
    support.train(config, run, f"data.path={data}", "data.label=colour", "method.name=closed-form", "tasks.count=1")
    assert "files in 'file', classes in 'colour'" in capsys.readouterr().err
    assert json.loads(call(capsys, "evaluate", run, data, "--json")[1])["accuracy"] == 100
    assert "'x' (20 images)" in call(capsys, "evaluate", run, data, "data.label=mood")[2]


def test_folders_without_test_images_train_and_give_null_figures(config, tmp_path):
    support.write_folders(tmp_path / "data", ["red", "green"], test=0)

    results = support.train(config, tmp_path / "run", f"data.path={tmp_path}/data", "tasks.count=2", "report.html=true")

    assert results["accuracy"] == [[None], [None, None]]
    assert [results[key] for key in ("final_accuracy", "average_accuracy", "forgetting")] == [None] * 3


def test_tensorboard_gets_the_rounds(odd):
    events = EventAccumulator(str(odd / "run/tensorboard")).Reload()

    losses = [line["loss"] for line in support.rounds(odd / "run") if line["task"] == 2]
    assert [event.value for event in events.Scalars("loss/task-2")] == pytest.approx(losses)


def test_the_report_opens_in_chromium_with_names_as_text(capsys, odd, tmp_path):
    assert call(capsys, "report", odd / "run")[1] == f"{odd}/run/report.html\n"
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = [support.program("chromium"), *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]

    page = subprocess.run(
        [
            *command,
            f"--user-data-dir={tmp_path}",
            f"--screenshot={tmp_path}/page.png",
            (odd / "run/report.html").as_uri(),
        ],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    ).stdout

    assert sorted(re.findall("<figcaption>(.*?)</figcaption>", page)) == sorted(["&lt;b&gt;bold", *ODD_NAMES[1:]])
    assert f'id="final">{support.results(odd / "run")["final_accuracy"]:.1f}<' in page
    assert page.count('class="expert"') == 4
    assert all(source.startswith("data:") for source in re.findall('(?:src|href)="(.*?)"', page))
    # The second task's orange, which nothing else on the first screen has, shows that the chart was drawn.
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB")).astype(int)
    assert (np.abs(pixels - (255, 178, 110)).max(axis=2) < 10).any()
