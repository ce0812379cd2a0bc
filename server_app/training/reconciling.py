"""Comparing a finished run with the sites' ledgers and folders, to find what a later stage has to do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from can_flower.console import say, some_of, warn
from can_flower.data.tasks import Task, registry
from can_flower.errors import FederationError, InputError
from can_flower.head.amendments import Admitted, Backlog, Rebuild
from can_flower.messages.envelope import EMPTY_LEDGER, Correction
from can_flower.models.descriptor import DescriptorOptions
from server_app.runs.state import Change
from server_app.training.trainer import Trainer
from strategies.heads.amending import fewest_amended, terms_of
from strategies.heads.state import GaussianState

Tasks = list[list[str]]

REBUILD = "`can-flower rebuild --help` says how to declare the pictures that were learnt."
ONLY_A_NEW_RUN = "That takes a new run: this one has trained on them, has capped their site, or has no record of them."


@dataclass
class Work:
    """What a stage is to do. ``Stage`` describes the fields."""

    tasks: Tasks
    domains: Tasks = field(default_factory=list)
    offered: list[str] = field(default_factory=list)
    corrections: list[Correction] = field(default_factory=list)
    amends: bool = False
    learns: bool = True


class Found(NamedTuple):
    """The total of the sites' ``Backlog``."""

    new: int = 0
    corrected: int = 0
    erased: int = 0
    stale: int = 0
    stuck: int = 0


def meet_ledgers(trainer: Trainer) -> None:
    """Follow renamed sites, have ledgers rebuilt as declared, and refuse the sites that have lost theirs."""
    roster = trainer.sites.roster
    if roster.kind.partitions:  # So far a node has described the source, and no site has its key or its ledger.
        trainer.sites.describe(Task([]))
    _follow_renamings(trainer)
    declared = {name: site for name, site in roster.descriptions.items() if site.declared}
    if rebuilt := [name for name, site in declared.items() if site.lost or trainer.stages_without_ledgers]:
        _rebuild(trainer, rebuilt)
    elif declared:
        warn("Pictures were declared as learnt, but no ledger needs to be rebuilt. The declaration is dropped.")
    for name, site in list(roster.descriptions.items()):
        if site.lost and not roster.kind.own_images:
            folder = trainer.run.ledgers.folder
            raise InputError(
                f"{folder} lacks the ledger of {some_of(site.lost)}. Restore it from a backup. Or else {REBUILD}"
            )
        if site.lost:
            warn(
                f"{name} has lost its ledger, and is left out so that nothing counts twice. "
                f"Restore its state from a backup. Or else {REBUILD}"
            )
            roster.refuse(name)
            trainer.refused.add(name)
    if not roster.descriptions:
        raise InputError("Every site has lost its ledger.")


def find_work(trainer: Trainer, tasks: Tasks, domains: Tasks, *, sifted: bool) -> Work | None:
    """Say what the sites have that the model lacks, and return what of it can be done now.

    ``tasks`` have the classes with new images. If ``sifted``, a task is left out while all its images have to wait.
    """
    sites, run = trainer.sites, trainer.run
    work = Work(tasks, domains, registry(tasks))
    if Backlog not in sites.exchanges:
        return work if tasks else None
    work.corrections = _corrections(trainer)
    envelope = sites.roster.delivery.envelope
    envelope.classes = registry([envelope.classes, work.offered, [name for _, name in work.corrections]])
    if not (found := backlog(trainer, work.offered, work.corrections)):
        raise FederationError("Too few sites have said what is new there. The warnings above have the causes.")
    _say_what_was_found(trainer, found)
    if Admitted not in sites.exchanges:
        return work if tasks else None
    if sifted:
        kept = [index for index in range(len(tasks)) if _has_images_to_add(trainer, work, index)]
        work.tasks, work.domains = [tasks[index] for index in kept], [domains[index] for index in kept if domains]
    targets = _targets(trainer, work) if found.corrected else []
    work.amends = bool(targets or found.erased)
    new_classes = [name for name in targets if name not in run.classes]
    if work.tasks:
        work.tasks = [registry([work.tasks[0], new_classes]), *work.tasks[1:]]
    elif work.amends:
        work.tasks, work.learns = [[*run.classes, *new_classes]], False
        work.domains = [registry(run.manifest.domains)] if trainer.settings.data.domains else []
    else:
        note_waiting(trainer, found)
        return None
    return work


def backlog(trainer: Trainer, classes: Sequence[str], corrections: Sequence[Correction]) -> Found | None:
    """Count, over all sites, the new pictures of these classes, these corrections, and the erasures."""
    sites = trainer.sites
    request = Backlog(classes=list(classes), corrections=list(corrections), **_terms(trainer))
    total = sites.total(request, list(sites.roster.nodes), task=Task([]))
    return Found(**{name: int(count) for name, count in total.items()}) if total else None


def note_waiting(trainer: Trainer, found: Found) -> None:
    """Enter in the next checkpoint how many pictures wait for the minimum count, unless it says so already."""
    progress, waiting = trainer.progress, found.new + found.corrected
    if trainer.head.minimum_count and (waiting != progress.left_out.get("left_out", 0) or trainer.run.in_progress):
        learnt = round(float(GaussianState(trainer.strategy.state).counts.sum()))
        progress.left_out = {"images": learnt + found.new, "left_out": waiting}


def say_what_waits(trainer: Trainer) -> None:
    if waiting := trainer.progress.left_out.get("left_out"):
        minimum = f"method.minimum_count={trainer.settings.method['minimum_count']}"
        say(f"Waiting: {waiting:,}. They count once enough of their class have gathered for {minimum}.")


def _follow_renamings(trainer: Trainer) -> None:
    roster = trainer.sites.roster
    ledgers = roster.delivery.ledgers
    for name, site in roster.descriptions.items():
        if site.former_name in ledgers.keys() - roster.descriptions.keys() and name not in ledgers:
            assert site.former_name
            ledgers[name] = ledgers.pop(site.former_name)
            GaussianState(trainer.strategy.state).rename_site(site.former_name, name)
            say(f"{name} has the pictures of {site.former_name}, and takes over its ledger.")


def _rebuild(trainer: Trainer, names: list[str]) -> None:
    """Have these sites enter what their operators have declared, and describe themselves again."""
    sites, manifest, learnt = trainer.sites, trainer.run.manifest, trainer.progress.task
    roster, state = sites.roster, GaussianState(trainer.strategy.state)
    summing: dict[str, Any] = {}
    if trainer.head.calibrates_itself and Admitted in sites.exchanges and (gaussians := state.gaussians):
        descriptor, width = DescriptorOptions.pick(state.descriptor), gaussians.means.shape[1]
        summing = {"descriptor": descriptor, "feature_extractor": state.feature_extractor, "width": width}
    if not roster.kind.own_images:
        roster.delivery.ledgers |= dict.fromkeys(roster.descriptions[names[0]].lost, EMPTY_LEDGER)
    task = Task(manifest.tasks[:learnt], manifest.domains[:learnt])
    if answered := list(sites.each(Rebuild(**summing), names, task=task)):
        trainer.progress.history.append(Change(kind="rebuild", about=answered))
        say(f"Rebuilt the ledger of {some_of(answered)}, from the pictures that were declared as learnt.")
    sites.describe(Task([]))


def _corrections(trainer: Trainer) -> list[Correction]:
    """List the pairs of classes between which the sites have corrected labels. A dropped class's folder is none."""
    run, names = trainer.run, registry(trainer.run.manifest.tasks)
    pairs = {pair for site in trainer.sites.roster.descriptions.values() for pair in site.corrections}
    as_dropped = {(names.index(placeholder), name) for placeholder, name in run.dropped.items()}
    return sorted(pair for pair in pairs - as_dropped if pair[0] < len(names) and pair[1] not in run.retired)


def _say_what_was_found(trainer: Trainer, found: Found) -> None:
    roster = trainer.sites.roster
    corrected, erased = found.corrected + found.stale, found.erased + found.stuck
    say(f"Found: {found.new:,} new, {corrected:,} corrected, {erased:,} to erase.")
    for name in (name for name, site in roster.descriptions.items() if site.leaving):
        say(f"{name} is leaving.")
    if found.stale:
        warn(f"The model cannot follow {found.stale:,} of the corrections. {ONLY_A_NEW_RUN}")
    if found.stuck:
        warn(f"{found.stuck:,} pictures that are to be erased stay in the model. {ONLY_A_NEW_RUN}")
    if trainer.stages_without_ledgers:
        say(
            "An earlier release kept no record of each picture's class, so what it learnt cannot be corrected "
            f"or erased. {REBUILD}"
        )


def _has_images_to_add(trainer: Trainer, work: Work, index: int) -> bool:
    """Return whether the minimum count would let any image of one of these tasks into a sum."""
    manifest = trainer.run.manifest
    domains = work.domains or [[] for _ in work.tasks]
    task = Task([*manifest.tasks, *work.tasks[: index + 1]], [*manifest.domains, *domains[: index + 1]])
    minimum_count = trainer.settings.method["minimum_count"]
    request = Admitted(classes=len(task.classes), minimum_count=minimum_count, corrections=[], **_terms(trainer))
    return bool(trainer.sites.total(request, list(trainer.sites.roster.nodes), task=task).get("images"))


def _targets(trainer: Trainer, work: Work) -> list[str]:
    """Return the classes that would get corrected pictures now.

    A class that the model lacks gets them only where nothing has to be trained on it, and no later task brings it.
    """
    sites, run = trainer.sites, trainer.run
    task = Task(run.manifest.tasks, run.manifest.domains)
    request = Admitted(
        classes=len(task.classes),
        minimum_count=fewest_amended(sites),
        corrections=work.corrections,
        **_terms(trainer),
    )
    if not (total := sites.total(request, list(sites.roster.nodes), task=task)):
        return []
    names = registry([[name for (_, name), count in zip(work.corrections, total["corrections"], strict=True) if count]])
    later = registry(work.tasks[1:])
    return [name for name in names if name in run.classes or (trainer.head.calibrates_itself and name not in later)]


def _terms(trainer: Trainer) -> dict[str, Any]:
    return terms_of(GaussianState(trainer.strategy.state), trainer.sites)
