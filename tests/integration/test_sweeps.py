import csv
import json
import shutil
from pathlib import Path

import pytest

from can_flower.errors import InputError
from server_app.cli.main import execute
from server_app.sweeps import running, tables
from server_app.sweeps.file import SWEEPS, folder_name, read_sweep
from tests import support

PUBLISHED = """\
title: 100% & more
base: folders
seeds: [0, 1]
methods:
  "=a|b_c": {method.name: lwf}
  glfc: {method.name: glfc}
settings:
  β 1: {federation.dirichlet: 1}
  domains: {data.domains: true}
published:
  final_accuracy:
    "=a|b_c": [12.3, null]
"""


@pytest.fixture
def read(tmp_path):
    def read(text, overrides=None, **options):
        (tmp_path / "sweep.yaml").write_text(text)
        return read_sweep(str(tmp_path / "sweep.yaml"), overrides or {}, **options)

    return read


def made_up(sweep, accuracies):
    run = {"accuracy": [[0]], "seconds": {"total": 0}, "bytes": {}}
    trials = [trial for trial in sweep.trials if trial.method != "glfc"]
    return {trial.folder: run | {"final_accuracy": each} for trial, each in zip(trials, accuracies, strict=False)}


def test_the_tables_have_mean_and_deviation_beside_the_published_figure_and_labels_stay_text(read):
    sweep = read(PUBLISHED)

    table = tables.tabulate(sweep, made_up(sweep, [10, 50, 14]))  # 10 and 14 deviate by √8.

    assert "| =a\\|b\\_c | 12.0 ± 2.8 [12.30] | 50.0 (1 of 2 runs) |\n| glfc |  | n/a |" in tables.as_markdown(table)
    assert r"=a$|$b\_c & 12.0 $\pm$ 2.8 {[}12.30{]} & 50.0" in tables.as_latex(table)
    assert r"\caption{100\% \& more" in tables.as_latex(table) and "published, not measured" in table.note
    first = next(csv.DictReader(tables.as_csv(table).splitlines()))
    assert [first[key] for key in ("method", "mean", "runs", "published")] == ["'=a|b_c", "12.0", "2", "12.3"]
    assert float(first["deviation"]) == pytest.approx(8**0.5)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ({"overrides": {"data.path": "/x"}}, True),
        ({"overrides": {"data.public": "/x"}}, True),
        ({"overrides": {"training.rounds": 1}}, False),
        ({"preset": "pretrained"}, False),
    ],
)
def test_published_figures_show_only_beside_the_papers_settings(read, given, shown):
    assert ("12.30" in tables.as_markdown(tables.tabulate(read(PUBLISHED, **given), {}))) == shown


GRID = """\
methods: [lwf, finetune]
settings: {short: {training.rounds: 1}, long: {training.rounds: 9}}
grid: {training: {lr: [0.01, 4e-2]}, federation.dirichlet: [0.5, null]}
"""


def test_a_grid_is_crossed_with_the_settings(read):
    sweep = read(GRID)

    found = {trial.setting: trial.settings for trial in sweep.trials}
    assert len({trial.folder for trial in sweep.trials}) == 16 and len(found) == 8
    assert sweep.settings[:2] == ["short, lr=0.01, dirichlet=0.5", "short, lr=0.01, dirichlet=null"]
    last = found["long, lr=4e-2, dirichlet=null"]
    assert (last.training.rounds, last.training.lr, last.federation.dirichlet) == (9, 0.04, None)
    assert read("methods: [lwf]\ngrid: {model.name: [cnn]}").settings == ["model.name=cnn"]
    with pytest.raises(InputError, match="the command line sets it too"):
        read(GRID, {"training.lr": "1"})


def test_only_picks_from_each_side_of_a_grid_whose_points_are_the_rows(read):
    sweep = read(GRID, only=["long", "dirichlet=0.5"])

    table = tables.tabulate(sweep, made_up(sweep, [10, 20, 30]))

    assert tables.as_markdown(table).splitlines()[2:6] == [
        "| Setting | lwf | finetune |",
        "| --- | --- | --- |",
        "| long, lr=0.01, dirichlet=0.5 | 10.0 | 20.0 |",
        "| long, lr=4e-2, dirichlet=0.5 | 30.0 |  |",
    ]
    assert "{tabular}{lrr}" in tables.as_latex(table)


def test_a_figure_by_task_has_a_column_for_each(read):
    sweep = read("methods: [can]\nfigures: first_task_accuracy\npublished: {first_task_accuracy: {can: [[null, 7]]}}")
    results = {sweep.trials[0].folder: {"accuracy": [[90], [60, 80]], "seconds": {"total": 1}, "bytes": {}}}

    assert "| can | 90.0 | 60.0 [7.00] |" in tables.as_markdown(tables.tabulate(sweep, results))


@pytest.mark.parametrize("name", SWEEPS)
def test_our_sweeps_hold_for_the_paper_and_for_the_mini_size(name, capsys):
    paper, mini = (read_sweep(name, {}, preset, seeds=[0]) for preset in (None, "cifar100-mini"))

    assert paper.as_published and paper.trials and mini.as_published == (name == "mini")
    assert {(trial.settings.model.name, trial.settings.data.image_size) for trial in mini.trials} == {("cnn", 16)}
    assert "has no" not in capsys.readouterr().err


def test_labels_never_share_a_folder_or_leave_the_sweeps():
    names = [folder_name(label) for label in ("can", "CAN", "β 1", "λ 1", "..", "a/b", "a b", "table.md")]

    assert len({name.casefold() for name in names}) == 8 and not any("/" in name or "." in name for name in names)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeds: [0]", "has no `methods`"),
        ("methods: [can]\nseed: 1", "Unknown setting 'seed'. The nearest is 'seeds'"),
        ("methods: [lfw]", "'lfw': method.name: there is no method"),
        ("methods: [can, lwf]\nsettings: {big: {method.size: 9}}", "'can' in 'big': Unknown setting"),
        ("methods: {lwf: {method.name: lwf, method.buffer_size: 9}}", "'lwf': Unknown setting 'method.buffer_size'"),
        ("methods: [can, lwf]\nsettings: {big: {method.radius: 9}}", "'can' in 'big': Unknown setting 'method.radius'"),
        ("methods: [can]\ncommon: {seed: 1}", "give seeds"),
        ("methods: [can]\nfigures: [accuracy]", "figures.0"),
        ("methods: [can]\npublished: {forgetting: {can: [1, 2]}}", "an entry per setting"),
        ("methods: [can]\ngrid: {training.lr: 0.1}", "training.lr must have a list"),
        ("methods: [can]\ngrid: {training.lr: []}", "training.lr must have a list"),
        ("methods: [can]\ngrid: {training.lr: [0,01, 0,04]}", "the value 0 twice. Decimals take a point"),
        ("methods: [can]\ngrid: {training.rl: [1]}", "'can' in 'rl=1': Unknown setting 'training.rl'"),
        ("methods: [can]\ngrid: {seed: [1, 2]}", "give seeds"),
        ("methods: [can]\ngrid: {method.name: [lwf]}", "method.name is in the grid, and 'can' sets it too"),
        ("methods: [can]\ngrid: {training.lr: [1]}\npublished: {forgetting: {can: [1]}}", "beside a grid"),
        pytest.param(
            f"methods: [can, lwf]\ngrid: { {f'key{index}': list(range(10)) for index in range(12)} }",
            "2,000,000,000,000 runs; the limit is 10,000",
            id="vast grid",
        ),
        pytest.param(f"methods: [can]\nseeds: {list(range(10_001))}", "10,001 runs; the limit is 10,000", id="many"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("given", "place"),
    [("settings: {big: {method.buffer_size: 9}}", "'lwf' in 'big'"), ("common: {method: {buffer_size: 9}}", "'lwf'")],
)
def test_an_option_is_named_once_for_the_method_that_lacks_it(read, capsys, given, place):
    can, lwf, *_ = read(f"methods: [can, lwf]\nseeds: [0, 1]\n{given}").trials

    said = " ".join(capsys.readouterr().err.split())
    assert said.count("has no") == 1 and f"{place}: its method has no method.buffer_size" in said
    assert can.settings.method["buffer_size"] == 9 and "buffer_size" not in lwf.settings.method


def test_a_stored_run_counts_after_a_download_but_not_with_other_public_images(read, config, reference, tmp_path):
    def stored(overrides):
        (trial,) = read(f"base: {config}\nmethods: [can]", overrides).trials
        return running.stored_run(trial, tmp_path)

    shutil.copytree(reference, tmp_path / "can/seed-0")

    assert stored({"data.download": True}).finished
    with pytest.raises(InputError, match=r"another data\.public"):
        stored({"data.public": "/x"})


def test_runs_are_dealt_over_the_visible_gpus(read, monkeypatch):
    monkeypatch.setattr(running.torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")

    slots = running._slots(read("methods: [can]").trials, jobs=3)

    assert [slots.get()["CUDA_VISIBLE_DEVICES"] for _ in range(slots.qsize())] == ["4", "7", "4"]


@pytest.mark.parametrize("device", ["cuda:0", "cuda:2"])
def test_runs_that_name_a_gpu_take_it_one_at_a_time_and_still_see_it(read, monkeypatch, device):
    monkeypatch.setattr(running.torch.cuda, "device_count", lambda: 4)

    slots = running._slots(read("methods: [can, lwf]", {"training.device": device}).trials, jobs=None)

    assert [slots.get() for _ in range(slots.qsize())] == [{}]


def test_a_sweep_skips_resumes_and_carries_on_past_a_failure(config, reference, tmp_path, capsys):
    from tests.integration.test_resume import Dying, Killed

    out, file = tmp_path / "out", tmp_path / "sweep.yaml"
    rows = {
        "bad": {"method.name": "joint", "training.lr": 1e30, "training.clip": None},
        "can": {},
        "lwf": {"method.name": "lwf"},
    }
    file.write_text(json.dumps({"base": str(config), "methods": rows}))
    shutil.copytree(reference, out / "can/seed-0")
    with pytest.raises(Killed):
        support.train(config, out / "lwf/seed-0", "method.name=lwf", grid=Dying(task=2, round=2))
    first_round = support.rounds(out / "lwf/seed-0")[0]

    assert execute(["sweep", str(file), "--out", str(out), "--jobs", "2"]) == 1

    printed = capsys.readouterr()
    assert "bad/seed-0 failed" in printed.err and "1 of 3 runs failed" in printed.err
    assert not (out / "can/seed-0.log").exists() and support.rounds(out / "lwf/seed-0")[0] == first_round
    for name in ("can", "lwf"):
        assert f"| {name} | {support.results(out / name / 'seed-0')['final_accuracy']:.1f} |" in printed.out
    assert {"table.md", "table.csv", "table.tex", "report.html"} <= {path.name for path in out.iterdir()}
    assert execute(["sweep", str(file), "--out", str(out), "--only", "can", "lwf"]) == 0
    assert execute(["sweep", str(file), "training.rounds=3", "--out", str(out)]) == 2
    assert "was run with another training.rounds" in capsys.readouterr().err


def test_report_draws_several_runs_together(reference, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = ["one", "<b>two"]
    for name in names:
        shutil.copytree(reference, name)

    assert execute(["report", *names]) == 0

    page = Path(capsys.readouterr().out.splitlines()[-1]).read_text()
    assert page.count("<img") == 2 and "&lt;b&gt;two" in page
    assert page.count(f"<td>{support.results(reference)['final_accuracy']:.1f}") >= 2
