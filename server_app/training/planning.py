"""From what the sites hold to a run's next stage, and whether they still hold it when the stage resumes."""

import difflib
from collections.abc import Callable
from itertools import chain
from statistics import median_high

from can_flower.config import Settings
from can_flower.console import say, some_of, warn
from can_flower.data import twins
from can_flower.data.class_names import Naming, describe_joined
from can_flower.data.split import DataSplit
from can_flower.data.tasks import (
    Task,
    merge_names,
    path_of,
    plan_domains,
    plan_tasks,
    registry,
    require_distinct_domains,
)
from can_flower.errors import InputError
from can_flower.head.exchanges import HeadOptions
from can_flower.messages.reports import ImageTotal
from server_app.editing.names import check_new_classes
from server_app.runs import migrations
from server_app.runs.directory import RunDirectory
from server_app.runs.state import Manifest, Stage, place_of
from server_app.training.evaluator import Evaluator
from server_app.training.memory import most_images, require_memory
from server_app.training.trainer import Trainer
from strategies.federation.loop import Federation
from strategies.federation.roster import Roster

Tasks = list[list[str]]

CLASSES_SHOWN = 100
CALIBRATION_FRACTIONS = {2000: 0.05, 200: 0.1}
"""From so many images on, this fraction is kept out of training to calibrate the model."""
HEAD_CALIBRATION_FRACTIONS = {200: 0.2}
"""The same where only the Gaussian head learns. These images enter it afterwards, so they cost no accuracy."""


def plan_stage(settings: Settings, trainer: Trainer, evaluator: Evaluator) -> Stage:
    """Return the stage that these settings and the connected sites' images give. It changes nothing of the run."""
    run, roster = trainer.run, trainer.sites.roster
    _require_separate_classes(settings, run)
    _agree_on_names(roster, run.manifest.naming(settings))
    tasks, domains = _plan_tasks(settings, run, roster, trainer.strategy.plan)
    cells, all_tasks = Task(tasks, domains).cells, [*run.manifest.tasks, *tasks]
    _warn_of_unrecorded(run, roster, tasks)
    _require_swapped_classes(settings, all_tasks)
    images = most_images(roster.descriptions.values(), cells) if roster.simulated else 0
    require_memory(trainer.settings, trainer.model, images=images, tasks=len(all_tasks))
    check_new_classes(run, tasks)
    _introduce_classes(settings, run, roster, tasks, evaluator.classes)
    _require_two_classes(settings, registry([run.classes, *tasks]))
    if scoring := evaluator.scoring_fraction(simulated=roster.simulated):
        split = DataSplit(scoring=scoring)
    else:
        split = _calibration_split(settings, trainer, registry(tasks))
    return Stage(
        settings=settings,
        name=trainer.stage_name,
        tasks=tasks,
        domains=domains,
        fingerprints=roster.kind.within(roster.kind.fingerprints(roster.descriptions), list(chain(*cells))),
        calibration=split.calibration or split.head_calibration,
        held_back=split.held_out,
        masked=trainer.sites.masked,
        too_small=_is_too_small(trainer, registry(tasks)),
    )


def require_same_images(run: RunDirectory, roster: Roster) -> None:
    """Refuse to resume if a class of an unfinished task is gone, or a simulated site's images of it have changed."""
    manifest, kind = run.manifest, roster.kind
    unfinished = manifest.cells[run.checkpoint.task :]
    advice = "Put it back as it was, or start a new run."
    held = set(chain(*(site.cells for site in roster.descriptions.values())))
    all_have_come = len(roster.descriptions) >= roster.federation.sites
    for cells in unfinished if all_have_come else []:
        present = {name for _, name in held.intersection(cells)}  # A task of several domains needs it in only one.
        if gone := next((cell for cell in cells if cell[1] not in present), None):
            new = difflib.get_close_matches(gone[1], {name for _, name in held} - set(registry(manifest.tasks)))
            renamed = f" Is it now {new[0]!r}?" if new else ""
            raise InputError(f"The class {path_of(gone)!r} is gone since the run began.{renamed} {advice}")
    before = kind.within(manifest.stages[-1].fingerprints, list(chain(*unfinished)))
    now = kind.within(kind.fingerprints(roster.descriptions), list(chain(*unfinished)))
    if before and (changed := before.items() ^ now.items()):
        raise InputError(f"The images of {min(changed)[0]!r} have changed since the run began. {advice}")


def tasks_holding_out(manifest: Manifest, last: int) -> list[int]:
    """Return the tasks up to ``last`` that trained on none of the images which that one holds out."""
    fractions = [stage.held_back for stage in manifest.stages for _ in stage.tasks]
    return [index for index in range(last + 1) if fractions[index] >= fractions[last]]


def _require_separate_classes(settings: Settings, run: RunDirectory) -> None:
    """Refuse ``data.spellings`` that would join classes which the model has learnt apart."""
    for group in settings.data.spellings:
        if len(learnt := [name for name in group if name in run.classes]) > 1:
            cause = f"data.spellings makes one class of {learnt[0]!r} and {learnt[1]!r}, but the model has both."
            raise InputError(f"{cause} Leave the setting out. A Gaussian head can join them by `classes merge`.")


def _agree_on_names(roster: Roster, naming: Naming) -> None:
    """Give each class one spelling in what the sites have said of themselves."""
    names = naming.names_of(name for site in roster.descriptions.values() for name in site.counts)
    roster.descriptions |= {name: site.renamed(names) for name, site in roster.descriptions.items()}
    if joined := describe_joined(names):
        say(f"Reading {some_of(joined)}.")


def _introduce_classes(settings: Settings, run: RunDirectory, roster: Roster, tasks: Tasks, tested: list[str]) -> None:
    """Print the stage's classes, and warn of those that may be another spelling of some other class."""
    names = registry(tasks)
    more = f" and {len(names) - CLASSES_SHOWN:,} more" if len(names) > CLASSES_SHOWN else ""
    say(f"Classes to learn ({len(names):,}): {', '.join(map(repr, names[:CLASSES_SHOWN]))}{more}")
    if settings.data.source not in ("folders", "npz"):
        return
    naming = Naming(settings.data.spellings, [*run.classes, *names], run.manifest.aliases)
    sources = [run.classes, naming.names_of(tested).values(), *(site.counts for site in roster.descriptions.values())]
    for warning in twins.warnings(sources, settings.data.spellings, among=set(names) - set(run.classes)):
        warn(warning)


def _require_two_classes(settings: Settings, classes: list[str]) -> None:
    """Refuse a model of one class, or warn of it if the settings ask for just that."""
    if len(classes) > 1:
        return
    cause = f"There is only one class, {classes[0]!r}, so the model would give that answer for every image."
    if settings.tasks.classes or settings.data.classes:
        warn(f"{cause} Its accuracy and its probabilities mean nothing until `extend` has added another.")
    else:
        raise InputError(f"{cause} Add images of another class, or set data.classes=1 and `extend` the run later.")


def _is_too_small(trainer: Trainer, classes: list[str]) -> bool:
    """Return whether the default minimum count may leave most classes of a divided source out of the Gaussian head.

    Under masks a class of 2m − 1 persons enters however it is divided: one site has m, or the others without it have.
    A run that has kept the minimum so far goes on keeping it.
    """
    roster, minimum = trainer.sites.roster, trainer.head.minimum_count
    if roster.kind.own_images or minimum != HeadOptions().minimum_count:
        return False
    if not all(stage.too_small for stage in trainer.run.finished_stages):
        return False
    source = next(iter(roster.descriptions.values()))
    sizes = [min(source.counts[name], source.persons.get(name, source.counts[name])) for name in classes]
    return median_high(sizes) < (2 * minimum - 1 if len(roster.nodes) > 1 else minimum)


def _plan_tasks(
    settings: Settings, run: RunDirectory, roster: Roster, adapt: Callable[[Tasks], Tasks]
) -> tuple[Tasks, Tasks]:
    """Return each task's classes and domains. ``adapt`` is the strategy's."""
    sites, known = roster.descriptions, registry(run.manifest.tasks)
    offered = merge_names({name: list(site.counts) for name, site in sites.items()})
    if run.finished_stages and roster.kind.own_images:
        _require_something_new(settings, known, offered)
    same_place = [stage for stage in run.finished_stages if stage.place == place_of(settings)]
    if not settings.data.domains:
        return adapt(plan_tasks(offered, settings, _classes_learnt_as_they_are(same_place, roster))), []
    held = {name: list(site.domains) for name, site in sites.items()}
    require_distinct_domains(held, registry(run.manifest.domains))
    domains = merge_names(held)
    classes = {each: registry([list(site.domains.get(each, ())) for site in sites.values()]) for each in domains}
    learnt = [domain for stage in same_place for domain in registry(stage.domains)]
    tasks, task_domains = plan_domains(classes, settings, learnt)
    return adapt(tasks), adapt(task_domains)


def _classes_learnt_as_they_are(stages: list[Stage], roster: Roster) -> list[str]:
    """Return the classes of a divided source whose images are the very ones that these stages learnt.

    Sites with images of their own need no such list, since they offer only what the run has not learnt.
    """
    if roster.kind.own_images:
        return []
    now = roster.kind.fingerprints(roster.descriptions)
    return [name for stage in stages for name, _ in stage.fingerprints.items() & now.items()]


def _require_something_new(settings: Settings, known: list[str], offered: list[str]) -> None:
    for name in registry(settings.tasks.classes or []):
        if name in known and name not in offered:
            raise InputError(f"tasks.classes names {name!r}, and no site has images of it that are left to learn.")
    if not offered:
        raise InputError("The sites hold no image that is left to learn.")


def _warn_of_unrecorded(run: RunDirectory, roster: Roster, tasks: Tasks) -> None:
    again = set(migrations.unrecorded_classes(run.finished_stages)) & set(registry(tasks))
    if again and not roster.simulated:
        cause = f"The release that learnt {min(again)!r} kept no record of its images, so any that remain count twice."
        warn(f"{cause} To leave old classes out, list the new ones in tasks.classes.")


def _require_swapped_classes(settings: Settings, tasks: Tasks) -> None:
    if (pair := settings.bad_sites.classes) and not any(set(pair) <= set(task) for task in tasks):
        raise InputError(f"bad_sites.classes: no task has both {pair[0]!r} and {pair[1]!r}.")


def _calibration_split(settings: Settings, trainer: Trainer, classes: list[str]) -> DataSplit:
    """Calibrate on ``data.calibration``, or else on a fraction that costs little and still gives enough images."""
    fraction, only_head_learns = settings.data.calibration, trainer.head.calibrates_itself
    if fraction is None:
        images = _count_images(trainer.sites, classes)
        defaults = HEAD_CALIBRATION_FRACTIONS if only_head_learns else CALIBRATION_FRACTIONS
        fraction = next((each for fewest, each in defaults.items() if images >= fewest), 0)
    return DataSplit(head_calibration=fraction) if only_head_learns else DataSplit(calibration=fraction)


def _count_images(sites: Federation, classes: list[str]) -> int:
    """Count all sites' images of these classes. Sites with images of their own give no counts under masks."""
    roster = sites.roster
    if sites.masked and roster.kind.own_images:
        return int(sites.total(ImageTotal(classes=classes), list(roster.nodes)).get("images", 0))
    return roster.kind.count_images(roster.descriptions, classes)
