"""From what the sites hold to the tasks of a run's last stage."""

from collections.abc import Callable, Mapping

from can_flower.data.tasks import merge_names, plan_domains, plan_tasks, registry
from can_flower.protocol.envelope import Description
from server_app.runs.directory import Manifest

Plan = Callable[[list[list[str]]], list[list[str]]]


def plan_stage(manifest: Manifest, sites: Mapping[str, Description], tested: list[str], plan: Plan) -> None:
    """Fill in the last stage. ``tested`` has the classes of the test images, and ``plan`` is the strategy's."""
    *earlier, stage = manifest.stages
    offered = merge_names({name: list(site.counts) for name, site in sites.items()}, registry(manifest.tasks))
    merge_names({"the sites": offered, "the test images": tested})
    alike = [each for each in earlier if each.place == stage.place]
    if stage.settings.data.domains:
        domains = merge_names({name: list(site.domains) for name, site in sites.items()}, registry(manifest.domains))
        classes = {each: registry([list(site.domains.get(each, ())) for site in sites.values()]) for each in domains}
        learnt = [domain for each in alike for domain in registry(each.domains)]
        stage.tasks, stage.domains = map(plan, plan_domains(classes, stage.settings, learnt))
        return
    # More of an old class is worth learning; the very images that taught it, still in their place, are not.
    checksums = next(iter(sites.values())).fingerprints
    learnt = [name for each in alike for name, _ in each.fingerprints.items() & checksums.items()]
    stage.tasks = plan(plan_tasks(offered, stage.settings, learnt))
    stage.fingerprints = {name: checksums[name] for name in registry(stage.tasks) if name in checksums}
