"""report.html: one file that opens offline."""

import json
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from can_flower.data.images import normalisation
from can_flower.data.tasks import registry
from can_flower.errors import InputError
from can_flower.storage.files import BLANK, with_checksum, write_atomically
from server_app.reports import charts, history, templates
from server_app.reports.evaluation import worst_classes, worst_confusions
from server_app.runs.directory import RunDirectory
from server_app.runs.results import percent, results_of

CHECKSUM_LINE = f"<!-- {BLANK} -->\n".encode()
"""A report ends with its own checksum, so that writing it again changes no other file of the run."""
CLASSES_SHOWN = 200
IMAGES_PER_CLASS = 4
ROWS_SHOWN = 12
"""The other rows of a long table are folded away."""
MAX_CONFUSIONS = 200
LARGEST_MATRIX = 31
PHASES = {
    "describe": "Start-up and describing",
    "alone": "Each site alone",
    "before_task": "Before tasks (profiling)",
    "rounds": "Rounds",
    "after_task": "After tasks (experts, synthesis)",
    "evaluation": "Evaluation",
    "checkpoints": "Checkpoints",
    "report": "Report",
    "total": "Total",
}


def render(template: str, **values: Any) -> bytes:
    """Fill in a page, with every value escaped."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"percent": percent, "thousands": "{:,}".format}
    return environment.from_string(templates.HEAD + template).render(values).encode(errors="replace")


def write_report(run: RunDirectory, target: Path | None = None) -> Path:
    """Write a run's report into the run, or to ``target``, and return its path."""
    results, finished = results_of(run, "running"), run.checkpoint.task
    if not finished:
        raise InputError(f"The run in {run.path} has not finished a task yet.")
    classes = registry(results["tasks"][:finished])
    shown = list(enumerate(classes))[-CLASSES_SHOWN:]
    rounds, weights, budgets = _rounds(run), results.get("forgetting_weights"), enumerate(results.get("budgets", []))
    scored = any(figure is not None for row in results["accuracy"] for figure in row)
    page = render(
        templates.REPORT,
        name=run.path.name,
        results=results,
        settings=run.manifest.settings,
        phases=PHASES,
        shown=shown,
        cut=f" The last {CLASSES_SHOWN} classes are shown." if len(shown) < len(classes) else "",
        scored=scored,
        mends=results.get("mends", []),
        headlines=_figures(results) or _facts(run, results, len(classes) - len(run.retired), len(rounds)),
        left_out=results.get("left_out"),
        accuracy_chart=charts.accuracy_chart(results) if scored else None,
        loss_chart=charts.loss_chart(rounds) if rounds else None,
        expertise=results.get("expertise", [None])[-1],
        experts=results.get("experts", [None])[-1],
        gallery=_gallery(run, shown),
        budgets=[(task, sites, weights[task] if weights else {}) for task, sites in budgets if task and sites],
        **_evaluation(results),
        **_history(run),
    )
    target = target or run.path / "report.html"
    write_atomically(target, with_checksum(page + CHECKSUM_LINE))
    return target


def has_checksum(page: bytes) -> bool:
    return page[-len(CHECKSUM_LINE) :].startswith(b"<!-- sha256:")


def is_intact(page: bytes) -> bool:
    return with_checksum(page[: -len(CHECKSUM_LINE)] + CHECKSUM_LINE) == page


def _figures(results: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """Return the headline figures that are known, by their id on the page."""
    figures = {
        "final": (results["final_accuracy"], "final accuracy (%)"),
        "average": (results["average_accuracy"], "average accuracy (%)"),
        "forgetting": (results["forgetting"], "forgetting (points)"),
        "given-task": (results["final_task_id_accuracy"], "given the task (%)"),
        "top-k": (results["final_top_k_accuracy"], f"top-{results['top_k']} (%)"),
        "calibration": ((results.get("evaluation") or {}).get("calibration_error"), "calibration error (points)"),
    }
    return {key: (percent(figure), caption) for key, (figure, caption) in figures.items() if figure is not None}


def _facts(run: RunDirectory, results: Mapping[str, Any], classes: int, rounds: int) -> dict[str, tuple[str, str]]:
    """Return the headlines of a run that has no figures."""
    sites, seconds = len(results.get("sites") or {}) or run.manifest.settings.federation.sites, results["seconds"]
    counts = [("class", "classes", classes), ("task", "tasks", run.checkpoint.task), ("site", "sites", sites)]
    counts += [("round", "rounds", rounds)] if rounds else []
    facts = {f"{one}-count": (f"{count:,}", one if count == 1 else several) for one, several, count in counts}
    return facts | {"time": (str(timedelta(seconds=round(seconds["total"]))), "time (h:mm:ss)")}


def _evaluation(results: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values for the sections on the last model's mistakes and calibration, and on the sites."""
    sites = [{"name": name, **site} for name, site in (results.get("sites") or {}).items()]
    sites.sort(key=lambda site: (site["accuracy"] is None, site["accuracy"] or 0))
    measured = any(site["accuracy"] is not None or site["alone"] is not None for site in sites)
    values = {"evaluation": None, "site_rows": sites if measured else [], "rows_shown": ROWS_SHOWN}
    if not ((evaluation := results.get("evaluation")) and evaluation["images"]):
        return values
    rows, confusions = worst_classes(evaluation), worst_confusions(evaluation)
    names = sorted(row.name for row in rows) if len(rows) <= LARGEST_MATRIX else []
    return values | {
        "evaluation": evaluation,
        "temperature": results.get("temperature"),
        "reliability_chart": charts.reliability_chart(evaluation["bins"]),
        "class_rows": rows,
        "untested": sum(not row["images"] for row in evaluation["classes"].values()),
        "confusions": confusions,
        "most_confusions": MAX_CONFUSIONS,
        "mistakes": sum(each.images for each in confusions),
        "matrix": [(true, [evaluation["confusion"].get(true, {}).get(name, 0) for name in names]) for true in names],
    }


def _history(run: RunDirectory) -> dict[str, Any]:
    """Return the run's changes, newest first, and a chart of the accuracy over time once there are two figures."""
    entries = history.entries_of(run)
    scored = [each for each in entries if each["time"] and each["accuracy"] is not None]
    chart = charts.history_chart(scored) if len(scored) > 1 else None
    ever_scored = any(each["accuracy"] is not None for each in entries)
    return {"history": entries[::-1], "history_chart": chart, "ever_scored": ever_scored}


def _rounds(run: RunDirectory) -> list[dict[str, Any]]:
    log = run.path / "rounds.jsonl"
    text = log.read_bytes()[: run.checkpoint.log_bytes] if log.exists() else b""
    lines = text.splitlines(keepends=True)
    return [json.loads(line) for line in lines if line.startswith(b"{") and line.endswith(b"}\n")]


def _gallery(run: RunDirectory, shown: list[tuple[int, str]]) -> list[tuple[str, str]]:
    """Return the first images of each class, if the strategy keeps a bundle named ``pool``."""
    if "pool" not in run.checkpoint.bundles:
        return []
    pool = run.bundle(run.checkpoint.bundles["pool"]).tensors()
    scale, offset = normalisation(run.manifest.settings.data)
    gallery = []
    for label, name in shown:
        if len(stored := pool["pixels"][pool["labels"] == label][:IMAGES_PER_CLASS]):
            pixels = (stored * pool["scale"] + pool["offset"] - offset) / scale
            gallery.append((name, charts.image_strip(pixels.clamp(0, 255).byte().numpy())))
    return gallery
