"""results.json and the closing table, both derived from the last checkpoint."""

from typing import Any

from rich.table import Table

from can_flower import metrics
from can_flower.console import console, say
from can_flower.storage import write_json
from server_app.runs.directory import FORMAT, RunDirectory


def results_of(run: RunDirectory, status: str, error: str | None = None) -> dict[str, Any]:
    checkpoint, settings = run.checkpoint, run.manifest.settings
    return checkpoint.values.get("records", {}) | {
        "format": FORMAT,
        "status": status,
        "error": error,
        "method": settings.method["name"],
        "seed": settings.seed,
        "tasks": run.manifest.tasks,
        "evaluated_on": checkpoint.evaluated_on,
        "accuracy": checkpoint.accuracy,
        "overall_accuracy": checkpoint.overall_accuracy,
        "final_accuracy": checkpoint.overall_accuracy[-1] if checkpoint.overall_accuracy else None,
        "average_accuracy": metrics.mean(checkpoint.overall_accuracy),
        "forgetting": metrics.forgetting(checkpoint.accuracy),
        "seconds": checkpoint.seconds | {"total": sum(checkpoint.seconds.values())},
        "bytes": {way: sum(phase.get(way, 0) for phase in checkpoint.traffic.values()) for way in ("up", "down")},
        "bytes_by_phase": checkpoint.traffic,
    }


def write_results(run: RunDirectory, status: str, error: str | None = None) -> dict[str, Any]:
    results = results_of(run, status, error)
    write_json(run.path / "results.json", results, durable=status != "running")
    return results


def percent(figure: float | None) -> str:
    return "n/a" if figure is None else f"{figure:.1f}"


def show_results(results: dict[str, Any]) -> None:
    rows = results["accuracy"]
    table = Table(
        "After task", title="Accuracy (%)", caption=results["evaluated_on"] and f"on {results['evaluated_on']} images"
    )
    first = max(0, len(rows) - 10)
    for heading in [*map(str, range(first + 1, len(rows) + 1)), "All"]:
        table.add_column(heading, justify="right")
    for index, (row, overall) in enumerate(zip(rows, results["overall_accuracy"], strict=True)):
        cells = [*map(percent, row), *[""] * (len(rows) - len(row))]
        table.add_row(str(index + 1), *cells[first:], percent(overall))
    console.print(table)
    final, average, forgetting = (percent(results[key]) for key in ("final_accuracy", "average_accuracy", "forgetting"))
    say(f"Final accuracy {final}, average accuracy {average}, forgetting {forgetting}.", "bold")
    if results["method"] == "can":
        say("That was the paper's method. For one that usually forgets less, run with method.name=can-plus.")
