"""report.html: one file that opens offline."""

import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from can_flower.data.images import normalisation
from can_flower.data.tasks import registry
from can_flower.errors import InputError
from can_flower.storage import write_atomically
from server_app.runs import charts
from server_app.runs.directory import RunDirectory
from server_app.runs.report_template import HEAD, TEMPLATE
from server_app.runs.results import percent, results_of

CLASSES_SHOWN = 200
IMAGES_PER_CLASS = 4
PHASES = {
    "describe": "Start-up and describing",
    "before_task": "Before tasks (profiling)",
    "rounds": "Rounds",
    "after_task": "After tasks (experts, synthesis)",
    "evaluation": "Evaluation",
    "checkpoints": "Checkpoints",
    "report": "Report",
    "total": "Total",
}


def render(template: str, **values: Any) -> bytes:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["percent"] = percent
    return environment.from_string(HEAD + template).render(values).encode(errors="replace")


def write_report(run: RunDirectory) -> Path:
    results, finished = results_of(run, "running"), run.checkpoint.task
    if not finished:
        raise InputError(f"The run in {run.path} has not finished a task yet.")
    classes = registry(results["tasks"][:finished])
    shown = list(enumerate(classes))[-CLASSES_SHOWN:]
    rounds, weights, budgets = _rounds(run), results.get("forgetting_weights"), enumerate(results.get("budgets", []))
    page = render(
        TEMPLATE,
        name=run.path.name,
        results=results,
        settings=run.manifest.settings,
        phases=PHASES,
        shown=shown,
        cut=f" The last {CLASSES_SHOWN} classes are shown." if len(shown) < len(classes) else "",
        accuracy_chart=charts.accuracy_chart(results),
        loss_chart=charts.loss_chart(rounds) if rounds else None,
        expertise=results.get("expertise", [None])[-1],
        experts=results.get("experts", [None])[-1],
        gallery=_gallery(run, shown),
        budgets=[(task, sites, weights[task] if weights else {}) for task, sites in budgets if task and sites],
    )
    write_atomically(run.path / "report.html", page, durable=False)
    return run.path / "report.html"


def _rounds(run: RunDirectory) -> list[dict[str, Any]]:
    log = run.path / "rounds.jsonl"
    text = log.read_bytes()[: run.checkpoint.log_bytes] if log.exists() else b""
    lines = text.splitlines(keepends=True)
    return [json.loads(line) for line in lines if line.startswith(b"{") and line.endswith(b"}\n")]


def _gallery(run: RunDirectory, shown: list[tuple[int, str]]) -> list[tuple[str, str]]:
    """The first images of each class, if the strategy keeps a bundle named ``pool``."""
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
