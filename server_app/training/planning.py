"""From what the sites hold to the tasks of a run's last stage, and whether they still hold it."""

import difflib
from collections.abc import Callable, Mapping
from itertools import chain

from can_flower.console import warn
from can_flower.data.tasks import Cell, Task, merge_names, path_of, plan_domains, plan_tasks, registry
from can_flower.errors import InputError
from server_app.runs import migrations
from server_app.runs.state import Checkpoint, Manifest, Stage
from strategies.federation.roster import Roster
from strategies.federation.sites import Sites

Plan = Callable[[list[list[str]]], list[list[str]]]

SET_ASIDE = 0.2
WITHHELD = {2000: 0.05, 200: 0.1}
"""From so many images on, this share calibrates a model that is trained."""
LEFT_OUT_UNSAID = 0.05


def plan_stage(manifest: Manifest, roster: Roster, tested: list[str], plan: Plan) -> None:
    """Fill in the last stage. ``tested`` has the classes of the test images, and ``plan`` is the strategy's."""
    (*earlier, stage), sites = manifest.stages, roster.descriptions
    known = registry(manifest.tasks)
    offered = merge_names({name: list(site.counts) for name, site in sites.items()}, known)
    merge_names({"the sites": offered, "the test images": tested})
    if earlier and not roster.shares:
        _require_something_new(stage, known, offered)
    alike = [each for each in earlier if each.place == stage.place]
    if stage.settings.data.domains:
        domains = merge_names({name: list(site.domains) for name, site in sites.items()}, registry(manifest.domains))
        classes = {each: registry([list(site.domains.get(each, ())) for site in sites.values()]) for each in domains}
        learnt = [domain for each in alike for domain in registry(each.domains)]
        stage.tasks, stage.domains = map(plan, plan_domains(classes, stage.settings, learnt))
    else:
        # More of an old class is worth learning; the very images that taught it, still in their place, are not.
        checksums = _fingerprints(roster) if roster.shares else {}
        learnt = [name for each in alike for name, _ in each.fingerprints.items() & checksums.items()]
        stage.tasks = plan(plan_tasks(offered, stage.settings, learnt))
    stage.fingerprints = _of_tasks(_fingerprints(roster), Task(stage.tasks, stage.domains).cells, stage)
    unrecorded = migrations.unrecorded_classes(earlier)
    if not roster.simulated and (again := sorted(set(unrecorded) & set(registry(stage.tasks)))):
        cause = f"The release that learnt {again[0]!r} kept no record of its images, so any that remain count twice."
        warn(f"{cause} To leave old classes out, list the new ones in tasks.classes.")


def _require_something_new(stage: Stage, known: list[str], offered: list[str]) -> None:
    """Sites with folders of their own offer only the images that the run has not learnt."""
    for name in registry(stage.settings.tasks.classes or []):
        if name in known and name not in offered:
            raise InputError(f"tasks.classes names {name!r}, and no site has images of it that are left to learn.")
    if not offered:
        raise InputError("The sites hold no image that is left to learn.")


def _fingerprints(roster: Roster) -> dict[str, int]:
    """Of simulated sites' images. A key is ``site/domain/class``, or as much of that as there is."""
    if roster.shares:
        return next(iter(roster.descriptions.values())).fingerprints
    sites = roster.descriptions.items()
    return {f"{name}/{key}": checksum for name, site in sites for key, checksum in site.fingerprints.items()}


def _of_tasks(fingerprints: Mapping[str, int], tasks: list[list[Cell]], stage: Stage) -> dict[str, int]:
    wanted, by_site = set(map(path_of, chain(*tasks))), stage.settings.data.site_folders
    return {key: each for key, each in fingerprints.items() if (key.partition("/")[2] if by_site else key) in wanted}


def require_same_images(manifest: Manifest, roster: Roster, checkpoint: Checkpoint) -> None:
    """Before a resume. The images of finished tasks may be gone, and a deployed site may have gained or lost some."""
    stage, coming = manifest.stages[-1], Task(manifest.tasks, manifest.domains).cells[checkpoint.task :]
    advice = "Put it back as it was, or start a new run."
    held = set(chain(*(site.cells for site in roster.descriptions.values())))
    everyone = len(roster.descriptions) >= roster.federation.sites
    for cells in coming if everyone else []:
        present = {name for _, name in held.intersection(cells)}  # A task of several domains needs it in only one.
        if gone := next((cell for cell in cells if cell[1] not in present), None):
            new = difflib.get_close_matches(gone[1], {name for _, name in held} - set(registry(manifest.tasks)))
            renamed = f" Is it now {new[0]!r}?" if new else ""
            raise InputError(f"The class {path_of(gone)!r} is gone since the run began.{renamed} {advice}")
    before, now = (_of_tasks(each, coming, stage) for each in (stage.fingerprints, _fingerprints(roster)))
    if before and (changed := before.items() ^ now.items()):
        raise InputError(f"The images of {min(changed)[0]!r} have changed since the run began. {advice}")


def calibration_share(stage: Stage, roster: Roster, sets_aside: bool) -> float:
    """``data.calibration``, or unless it is set, a share that costs little accuracy and still gives enough images."""
    if (share := stage.settings.data.calibration) is not None:
        return share
    sites, names = list(roster.descriptions.values())[: 1 if roster.shares else None], registry(stage.tasks)
    images = sum(site.counts.get(name, 0) for site in sites for name in names)
    shares = dict.fromkeys(WITHHELD, SET_ASIDE) if sets_aside else WITHHELD
    return next((share for fewest, share in shares.items() if images >= fewest), 0)


def tasks_holding_back(manifest: Manifest, last: int) -> list[int]:
    """The tasks up to ``last`` that trained on none of the images which that one holds back."""
    shares = [stage.held_back for stage in manifest.stages for _ in stage.tasks]
    return [index for index in range(last + 1) if shares[index] >= shares[last]]


def left_out(sites: Sites, minimum_count: int) -> dict[str, int]:
    """How many of the task's images there are, and how many the Gaussian head will not get. It warns of many."""
    counts = [count for site in sites.images().values() for count in site if count]
    images, few = sum(counts), [count for count in counts if count < minimum_count]
    if sum(few) > LEFT_OUT_UNSAID * images:
        remedy = f"To use them all, run with method.minimum_count={min(few)}, which reveals more of each image"
        warn(
            f"Task {sites.task.index + 1} leaves out {sum(few):,} of {images:,} images ({sum(few) / images:.0%}), "
            f"since their site has fewer than {minimum_count} of their class. {remedy}."
        )
    return {"images": images, "left_out": sum(few)}
