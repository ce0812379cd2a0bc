"""From what the sites hold to a run's next stage, and whether they still hold it when the stage resumes."""

import difflib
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
from server_app.training import reconciling
from server_app.training.evaluator import Evaluator
from server_app.training.memory import most_images, require_memory
from server_app.training.reconciling import REBUILD, Tasks, Work
from server_app.training.trainer import Trainer
from strategies.federation.loop import Federation
from strategies.federation.roster import Roster

CLASSES_SHOWN = 100
CALIBRATION_FRACTIONS = {2000: 0.05, 200: 0.1}
"""From so many images on, this fraction is kept out of training to calibrate the model."""
HEAD_CALIBRATION_FRACTIONS = {200: 0.2}
"""The same where only the Gaussian head learns. These images enter it afterwards, so they cost no accuracy."""


def find_work(settings: Settings, trainer: Trainer) -> Work | None:
    """Return what these settings and the connected sites' images give a stage to do, or ``None`` if nothing."""
    run, roster = trainer.run, trainer.sites.roster
    _require_separate_classes(settings, run)
    _agree_on_names(roster, run.manifest.naming(settings))
    tasks, domains = _plan_tasks(settings, trainer)
    if not run.finished_stages:
        return Work(tasks, domains)
    check_new_classes(run, tasks)
    is_listed = settings.tasks.classes or settings.tasks.domains
    sifted = bool(tasks) and not (is_listed or _is_too_small(trainer, registry(tasks)))
    work = reconciling.find_work(trainer, tasks, domains, sifted=sifted)
    if trainer.anew:
        _say_what_is_lost(run, work)
    return work


def plan_stage(settings: Settings, trainer: Trainer, evaluator: Evaluator, work: Work) -> Stage:
    """Return the stage that does this work. It changes nothing of the run."""
    run, roster = trainer.run, trainer.sites.roster
    stage = Stage(
        settings=settings,
        name=trainer.stage_name,
        masked=trainer.sites.masked,
        in_ledgers=True,
        deployed=not roster.simulated,
        anew=trainer.anew,
        **vars(work),
    )
    if not work.learns:
        earlier = run.manifest.since_last_backbone
        stage.calibration = stage.held_back = min(each.held_back for each in earlier)
        stage.too_small = all(each.too_small for each in earlier)
        return stage
    tasks = work.tasks
    cells, all_tasks = Task(tasks, work.domains).cells, [*run.manifest.tasks, *tasks]
    _warn_of_unrecorded(trainer, tasks)
    _require_swapped_classes(settings, all_tasks)
    images = most_images(roster.descriptions.values(), cells) if roster.simulated else 0
    require_memory(trainer.settings, trainer.model, images=images, tasks=len(all_tasks))
    _introduce_classes(settings, run, roster, tasks, evaluator.classes)
    _require_two_classes(settings, registry([run.classes, *tasks]), is_later=bool(run.finished_stages))
    if scoring := evaluator.scoring_fraction(simulated=roster.simulated):
        split = DataSplit(scoring=scoring)
    else:
        split = _calibration_split(settings, trainer, registry(tasks))
    stage.fingerprints = roster.kind.within(roster.kind.fingerprints(roster.descriptions), list(chain(*cells)))
    stage.calibration, stage.held_back = split.calibration or split.head_calibration, split.held_out
    stage.too_small = _is_too_small(trainer, registry(tasks))
    return stage


def require_same_images(run: RunDirectory, roster: Roster) -> None:
    """Refuse to resume if a class of an unfinished task is gone, or a simulated site's images of it have changed."""
    manifest, kind = run.manifest, roster.kind
    if not manifest.stages[-1].learns:
        return
    unfinished = manifest.cells[run.checkpoint.task :]
    corrected = {name for _, name in manifest.stages[-1].corrections}
    advice = "Put it back as it was, or start a new run."
    held = set(chain(*(site.cells for site in roster.descriptions.values())))
    all_have_come = len(roster.descriptions) >= roster.federation.sites
    for cells in unfinished if all_have_come else []:
        present = {name for _, name in held.intersection(cells)}  # A task of several domains needs it in only one.
        if gone := next((cell for cell in cells if cell[1] not in present | corrected), None):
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


def _require_two_classes(settings: Settings, classes: list[str], *, is_later: bool) -> None:
    """Refuse a model of one class, or warn of it if the settings ask for just that."""
    if len(classes) > 1:
        return
    cause = f"There is only one class, {classes[0]!r}, so the model would give that answer for every image."
    if settings.tasks.classes or settings.data.classes or is_later:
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
    sizes = [min(count, source.persons.get(name, count)) for name in classes if (count := source.counts.get(name))]
    return median_high(sizes or [0]) < (2 * minimum - 1 if len(roster.nodes) > 1 else minimum)


def _plan_tasks(settings: Settings, trainer: Trainer) -> tuple[Tasks, Tasks]:
    """Return each task's classes and domains. A later stage may have none."""
    run, roster, adapt = trainer.run, trainer.sites.roster, trainer.strategy.plan
    sites, is_later = roster.descriptions, bool(run.finished_stages)
    offered = merge_names({name: list(site.counts) for name, site in sites.items()})
    if is_later:
        _require_something_new("tasks.classes", registry(settings.tasks.classes or []), run.manifest.tasks, offered)
    unrecorded = trainer.stages_without_ledgers
    if not settings.data.domains:
        if settings.tasks.classes or not is_later:
            return adapt(plan_tasks(offered, settings)), []
        stay_dropped = set(run.dropped.values()).difference(run.classes) if trainer.anew else ()
        wanted = set(offered).difference(_classes_of_earlier_releases(settings, unrecorded, roster), stay_dropped)
        if not wanted:
            return [], []
        # The order of a shared source's classes is that of all of them, whichever are left to learn.
        every = offered if roster.kind.own_images else next(iter(sites.values())).classes
        return adapt(plan_tasks(every, settings, [name for name in every if name not in wanted])), []
    held = {name: list(site.domains) for name, site in sites.items()}
    require_distinct_domains(held, registry(run.manifest.domains))
    domains = merge_names(held)
    _require_something_new("tasks.domains", settings.tasks.domains or [], run.manifest.domains, domains)
    classes = {each: registry([list(site.domains.get(each, ())) for site in sites.values()]) for each in domains}
    learnt = [domain for stage in unrecorded if stage.place == place_of(settings) for domain in registry(stage.domains)]
    if is_later and not (set(domains).difference(learnt) or settings.tasks.domains):
        return [], []
    tasks, task_domains = plan_domains(classes, settings, learnt)
    return adapt(tasks), adapt(task_domains)


def _classes_of_earlier_releases(settings: Settings, stages: list[Stage], roster: Roster) -> list[str]:
    """Return the classes of a shared source that these stages, which kept no ledger, may have learnt as they are.

    Their checksums tell whether a class is the same. If it has changed in place, a sum of it would count some twice.
    """
    if roster.kind.own_images:
        return []
    now = roster.kind.fingerprints(roster.descriptions)
    same = {name for stage in stages for name, _ in stage.fingerprints.items() & now.items()}
    here = [stage for stage in stages if stage.place == place_of(settings)]
    in_place = {name for stage in here for name in stage.fingerprints.keys() & now}
    if settings.method.get("head") != "gaussian" or not (changed := sorted(in_place - same)):
        return sorted(same)
    warn(
        f"The images of {some_of(list(map(repr, changed)))} have changed since an earlier release learnt them, "
        f"and are left out until it is known which are new. {REBUILD}"
    )
    return sorted(same | in_place)


def _require_something_new(key: str, listed: list[str], earlier: Tasks, offered: list[str]) -> None:
    if spent := set(listed).intersection(registry(earlier)).difference(offered):
        raise InputError(f"{key} names {min(spent)!r}, and no site has images of it that are left to learn.")


def _say_what_is_lost(run: RunDirectory, work: Work | None) -> None:
    """Say which classes a new backbone would lose, before it sums anything."""
    if not work:
        raise InputError("The sites have no images left that a new backbone could learn from.")
    say("The new backbone sums again what the sites still have. Pictures that they have deleted leave the model.")
    if lost := [name for name in run.classes if name not in registry(work.tasks)]:
        warn(
            f"These classes are lost, for want of images: {', '.join(map(repr, lost))}. "
            f"To go back afterwards: {run.command('undo')}"
        )


def _warn_of_unrecorded(trainer: Trainer, tasks: Tasks) -> None:
    again = set(migrations.unrecorded_classes(trainer.stages_without_ledgers)) & set(registry(tasks))
    if again and not trainer.sites.roster.simulated:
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
