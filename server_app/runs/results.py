"""results.json and the closing table, both derived from the last checkpoint."""

from collections.abc import Mapping
from typing import Any

from rich.table import Column, Table

from can_flower.console import console, printable, say, some_of, warn
from can_flower.evaluation import metrics
from can_flower.messages import CALIBRATION
from can_flower.methods.table import METHODS
from can_flower.storage.files import write_json
from server_app.runs import migrations
from server_app.runs.directory import RunDirectory
from server_app.runs.spending import epsilon_spent
from server_app.runs.state import FORMAT
from server_app.runs.transactions import RESULTS
from strategies.defence.suspects import DEFENDED, suspects_of

ROWS_SHOWN = 20


def results_of(run: RunDirectory, status: str, error: str | None = None) -> dict[str, Any]:
    """Return the content of results.json."""
    checkpoint, settings = run.checkpoint, run.manifest.settings
    top_k = [checkpoint.top_k_accuracy.get(task) for task in range(checkpoint.task)]
    with_task_id = [checkpoint.task_id_accuracy.get(task) for task in range(checkpoint.task)]
    tested = migrations.checksums_of_test_images(run.manifest, checkpoint)
    return checkpoint.values.get("records", {}) | {
        "format": FORMAT,
        "status": status,
        "error": error,
        "method": settings.method["name"],
        "seed": settings.seed,
        "tasks": run.manifest.tasks,
        "domains": run.manifest.domains,
        "evaluated_on": checkpoint.evaluated_on,
        "accuracy": checkpoint.accuracy,
        "overall_accuracy": checkpoint.overall_accuracy,
        "final_accuracy": checkpoint.overall_accuracy[-1] if checkpoint.overall_accuracy else None,
        "average_accuracy": metrics.mean(checkpoint.overall_accuracy),
        "last_rounds_accuracy": metrics.mean(checkpoint.last_rounds),
        "forgetting": metrics.forgetting(checkpoint.accuracy, tested),
        "evaluation": checkpoint.evaluation,
        "sites": checkpoint.sites,
        "suspects": suspects_of(checkpoint.values),
        "defended": checkpoint.values.get(DEFENDED, {}),
        "privacy": _privacy_spent(run),
        "temperature": (checkpoint.values.get(CALIBRATION) or {}).get("temperature"),
        "left_out": checkpoint.left_out or None,
        "absent": checkpoint.absent,
        "top_k": settings.report.top_k,
        "top_k_accuracy": top_k,
        "final_top_k_accuracy": top_k[-1] if top_k else None,
        "task_id_accuracy": with_task_id,
        "final_task_id_accuracy": with_task_id[-1] if with_task_id else None,
        "seconds": checkpoint.seconds | {"total": sum(checkpoint.seconds.values())},
        "bytes": {way: sum(phase.get(way, 0) for phase in checkpoint.traffic.values()) for way in ("up", "down")},
        "bytes_by_phase": checkpoint.traffic,
    }


def _privacy_spent(run: RunDirectory) -> dict[str, Any]:
    """Return what the run has cost an image, and whether all of its sums were masked."""
    stages, privacy = run.manifest.stages, run.manifest.settings.privacy
    secure = {"secure_sums": all(stage.masked or stage.settings.federation.secure_sums is True for stage in stages)}
    return {"epsilon": epsilon_spent(run), "delta": privacy.delta if privacy.epsilon else None, **secure}


def figures_of(results: Mapping[str, Any]) -> dict[str, Any]:
    """Return the results, with the further figures by which runs are compared."""
    costs = {"seconds": results["seconds"]["total"], "megabytes": sum(results["bytes"].values()) / 1e6}
    return {**results, **costs, "first_task_accuracy": [row[0] for row in results["accuracy"]]}


def write_results(run: RunDirectory, status: str, error: str | None = None) -> dict[str, Any]:
    results = results_of(run, status, error)
    write_json(run.path / RESULTS, results, durable=status != "running")
    return results


def percent(figure: float | None) -> str:
    return "n/a" if figure is None else f"{figure:.1f}"


def _show_sites(sites: Mapping[str, Mapping[str, float | None]]) -> None:
    table = Table("Site", Column("Together", justify="right"), Column("Alone", justify="right"))
    for name, figures in sites.items():
        if figures["accuracy"] is not None:
            table.add_row(printable(name), percent(figures["accuracy"]), percent(figures["alone"]))
    if table.rows:
        console.print(table)


def show_results(results: dict[str, Any]) -> None:
    rows, source = results["accuracy"], results["evaluated_on"]
    table = Table("After task", title="Accuracy (%)", caption=source and f"on {source} images")
    first = max(0, len(rows) - 10)
    for heading in [*map(str, range(first + 1, len(rows) + 1)), "All"]:
        table.add_column(heading, justify="right")
    for index, (row, overall) in list(enumerate(zip(rows, results["overall_accuracy"], strict=True)))[-ROWS_SHOWN:]:
        cells = [*map(percent, row), *[""] * (len(rows) - len(row))]
        table.add_row(str(index + 1), *cells[first:], percent(overall))
    console.print(table)
    final, average, forgetting = (percent(results[key]) for key in ("final_accuracy", "average_accuracy", "forgetting"))
    say(f"Final accuracy {final}, average accuracy {average}, forgetting {forgetting}.", "bold")
    if (last_rounds := results.get("last_rounds_accuracy")) is not None:
        say(f"Over the last rounds {percent(last_rounds)}.")
    if source == "held-out" and results["final_accuracy"] is None:
        say("A task has no score if it has fewer held-out images than method.minimum_count. data.holdout adds more.")
    with_task_id, top_k = percent(results["final_task_id_accuracy"]), percent(results["final_top_k_accuracy"])
    say(f"Given the task {with_task_id}, top-{results['top_k']} {top_k}.")
    _show_sites(results["sites"])
    for site, reason in results.get("suspects", {}).items():
        warn(f"{site} looks wrong. {reason}")
    if absent := results.get("absent"):
        warn(f"The images of {some_of(absent)} are missing. The next extend learns them, if the site is there.")
    if (privacy := results["privacy"])["epsilon"]:
        say(f"Each image has cost epsilon {privacy['epsilon']:.3g}, at delta {privacy['delta']:g}.")
    if results["temperature"] is None:
        say("The probabilities are not calibrated: no or too few images were kept back for that (data.calibration).")
    if results["method"] in METHODS and (advice := METHODS[results["method"]].advice):
        say(advice)
