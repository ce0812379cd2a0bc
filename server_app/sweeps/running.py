"""Running a sweep: each run in a process of its own, several at once."""

import os
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from queue import SimpleQueue

import torch

from can_flower.console import printable, say, warn
from can_flower.errors import FederationError, InputError
from can_flower.storage.files import write_atomically
from can_flower.training.compute import available_cores
from server_app.reports.comparison import Runs, write_comparison
from server_app.runs.directory import RunDirectory, locked
from server_app.runs.results import percent, results_of
from server_app.runs.state import MANIFEST
from server_app.runtimes import child
from server_app.settings.reading import OPERATIONAL, changes
from server_app.sweeps import tables
from server_app.sweeps.file import HARMLESS, Sweep, Trial


def run_sweep(sweep: Sweep, out: Path, jobs: int | None) -> None:
    """Do the unfinished runs, and rewrite the tables after each. A failed run stops no other, and raises last."""
    if jobs is not None and jobs < 1:
        raise InputError(f"--jobs must be at least 1, not {jobs}.")
    if out.is_file() or (out / MANIFEST).exists():
        raise InputError(f"{out} is a file or a single run. A sweep needs a directory of its own.")
    for (method, setting), reason in sweep.refused.items():
        warn(f"Leaving out {method} {setting}".rstrip() + f": {reason}")
    with locked(out):
        begun = {trial.folder: stored_run(trial, out) for trial in sweep.trials}
        results = {folder: results_of(run, "finished") for folder, run in begun.items() if run and run.finished}
        waiting = [trial for trial in sweep.trials if trial.folder not in results]
        failed = []
        slots = _slots(waiting, jobs)
        say(f"{len(results)} of {len(sweep.trials)} runs are finished. The others go {slots.qsize()} at a time.")
        _write_tables(sweep, results, out)
        pool = ThreadPoolExecutor(slots.qsize())
        try:
            futures = {pool.submit(_run_trial, trial, out, slots): trial for trial in waiting}
            for future in as_completed(futures):
                folder = futures[future].folder
                if fault := future.result():
                    failed.append(folder)
                    warn(f"{folder} failed: {fault}")
                    continue
                results[folder] = results_of(RunDirectory.open(out / folder), "finished")
                say(f"{len(results)}/{len(sweep.trials)} {folder}: {percent(results[folder]['final_accuracy'])}")
                _write_tables(sweep, results, out)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        write_comparison(out / "report.html", sweep.file.title, _sections(sweep, results))
    print(printable((out / "table.md").read_text("utf-8")), end="")
    if failed:
        raise FederationError(f"{len(failed)} of {len(sweep.trials)} runs failed. The same command tries them again.")


def stored_run(trial: Trial, out: Path) -> RunDirectory | None:
    """Open the trial's run, if it was begun. One with other settings is neither counted nor overwritten."""
    if not (out / trial.folder / MANIFEST).exists():
        return None
    run = RunDirectory.open(out / trial.folder)
    changed = changes(run.manifest.settings, trial.settings)
    if others := [key for key in changed if key not in HARMLESS]:
        raise InputError(f"{run.path} was run with another {others[0]}. Remove it, or give another --out.")
    if "data.path" in changed:
        warn(f"{run.path} read {run.manifest.settings.data.path}, which is taken to be the same data.")
    return run


def _slots(trials: list[Trial], jobs: int | None) -> SimpleQueue[dict[str, str]]:
    """Return the environment of each run that goes at once. GPUs are dealt out in turn, unless runs name theirs."""
    named = {device for trial in trials if (device := trial.settings.training.device).startswith("cuda:")}
    wants_any = not named and any(trial.settings.training.device != "cpu" for trial in trials)
    gpus = torch.cuda.device_count() if wants_any else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")[:gpus]
    threads = max((trial.settings.training.threads or 1 for trial in trials), default=1)
    slots: SimpleQueue[dict[str, str]] = SimpleQueue()
    for index in range(jobs or len(named) or gpus or max(1, available_cores() // threads)):
        slots.put({"CUDA_VISIBLE_DEVICES": visible[index % gpus]} if gpus else {})
    return slots


def _run_trial(trial: Trial, out: Path, slots: SimpleQueue[dict[str, str]]) -> str | None:
    """Run or resume a trial, and return the cause if that failed. It has one thread unless its settings name more."""
    directory, values = out / trial.folder, trial.settings.model_dump(mode="json")
    values["training"]["threads"] = values["training"]["threads"] or 1
    config, log = directory.with_suffix(".yaml"), directory.with_suffix(".log")
    child.write_settings(config, values)
    arguments = ["run", str(config), "--out", str(directory)]
    if (directory / MANIFEST).exists():
        now = {key: values[key.split(".")[0]][key.split(".")[1]] for key in OPERATIONAL}
        arguments = ["resume", str(directory), *(f"{key}={each}" for key, each in now.items() if each is not None)]
        arguments += [f"model.name={trial.settings.model.name}", f"method.name={trial.settings.method['name']}"]
    arguments += ["--runtime", "in-process"]
    slot = slots.get()
    try:
        with (
            log.open("ab") as file,
            child.start(arguments, slot, stdout=file, stderr=file),
        ):
            return None
    except (InputError, FederationError) as error:
        cause = str(error).partition("\n")[0]
        return f"{cause} See {log}"
    finally:
        slots.put(slot)


def _sections(sweep: Sweep, results: tables.Results) -> dict[str, Runs]:
    """Group the runs for the report: the methods under each setting, or a grid's points under each method."""
    runs, methods, settings = tables.runs_by_cell(sweep, results), sweep.methods, sweep.settings
    if sweep.file.grid:
        return {method: {each: runs[method, each] for each in settings if runs[method, each]} for method in methods}
    return {setting: {each: runs[each, setting] for each in methods if runs[each, setting]} for setting in settings}


def _write_tables(sweep: Sweep, results: tables.Results, out: Path) -> None:
    table = tables.tabulate(sweep, results)
    for suffix, write in [("md", tables.as_markdown), ("csv", tables.as_csv), ("tex", tables.as_latex)]:
        write_atomically(out / f"table.{suffix}", write(table).encode(), durable=False)
