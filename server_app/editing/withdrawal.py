"""``withdraw``: a Gaussian head without one site's contribution."""

from pathlib import Path

from can_flower.config import PATCH_NETWORKS, Settings
from can_flower.console import say
from can_flower.data.tasks import registry
from can_flower.errors import InputError, suggestion
from can_flower.head import gaussian
from can_flower.head.gaussian import Gaussians
from can_flower.messages import MERGED, Payload
from can_flower.messages.envelope import EMPTY_LEDGER
from server_app.editing import names
from server_app.editing.edits import NOT_CALIBRATED_AGAIN, open_finished, record_edit, store_head
from server_app.runs import migrations
from server_app.runs.directory import RunDirectory
from strategies.defence import suspects
from strategies.heads.state import GaussianState


def withdraw(path: Path, site: str, backbone: str | None = None) -> None:
    """Solve the head without one site's sums, and delete every file that has this site's."""
    with open_finished(path) as run:
        state = Payload(run.checkpoint.values, run.bundles())
        head = GaussianState(state)
        classes = registry(run.manifest.tasks)
        without = _without_share if head.sites else _without_total
        gaussians = without(run, head, site).padded(len(classes))
        before = head.counts.tolist()
        if not any(count for label, count in enumerate(gaussians.counts) if label not in head.dropped):
            raise _alone(run, site)
        head.gaussians = gaussians
        run.checkpoint.ledgers[site] = EMPTY_LEDGER
        counts = zip(classes, before, gaussians.counts, strict=True)
        lost = [name for name, was, now in counts if was and not now and name not in run.retired]
        names.name_labels(run, names.retire(run, lost, "withdrawn"))
        for stage in (stage for stage in run.manifest.stages if stage.settings.data.site_folders):
            stage.fingerprints = {key: each for key, each in stage.fingerprints.items() if key.split("/")[0] != site}
        erased, accuracy = round(sum(before) - float(gaussians.counts.sum())), run.checkpoint.overall_accuracy[-1]
        record_edit(run, "withdraw", erased, site=site, classes=lost, accuracy_before=accuracy)
        run.clear_cache()
        store_head(run, state, backbone, withdrawn=site)
    _say_what_stays(run.manifest.settings, head, site, lost)


def _without_share(run: RunDirectory, head: GaussianState, site: str) -> Gaussians:
    """Return the other sites' Gaussians, in a run that has kept them apart."""
    _require_site(run, site, head.sites)
    head.remove_site(site)
    if not head.sites:
        raise _alone(run, site)
    return head.pooled()


def _without_total(run: RunDirectory, head: GaussianState, site: str) -> Gaussians:
    """Return the Gaussians less the total in a simulated site's ledger."""
    manifest, checkpoint = run.manifest, run.checkpoint
    cause = f"The run in {run.path} has not kept the sites' shares apart"
    if manifest.settings.method["name"] != "closed-form" or manifest.settings.privacy.epsilon:
        raise InputError(f"{cause}. withdraw needs a run of method.name=closed-form, without privacy.epsilon.")
    if run.is_deployed:
        raise InputError(f"{cause}, and only {site} knows its own. There, run `can-flower leave KIT`, and then extend.")
    ledgers = {name: run.ledgers.get(revision) for name, revision in checkpoint.ledgers.items()}
    if migrations.stages_without_ledgers(manifest, checkpoint):
        raise InputError(f"{cause}, and an earlier release kept no ledger. See `can-flower rebuild --help`.")
    _require_site(run, site, [name for name, ledger in ledgers.items() if not ledger or ledger.header.total])
    if not (ledger := ledgers[site]) or not (total := run.ledgers.total_of(ledger)):
        raise InputError(f"The ledger of {site} is missing from {run.ledgers.folder}. Restore it from a backup.")
    if site in suspects.reduced(checkpoint.values):
        raise InputError(f"The defence has scaled the sums of {site} down, so only a new run can leave them out.")
    labels = list(range(len(total["counts"])))
    for merged, heir in checkpoint.values.get(MERGED, ()):
        labels = [heir if label == merged else label for label in labels]
    assert head.gaussians
    total = gaussian.by_label(total, labels, len(head.counts))
    return gaussian.amended(head.gaussians, {name: -each for name, each in total.items()})


def _require_site(run: RunDirectory, site: str, sites: list[str]) -> None:
    if site not in sites:
        raise InputError(f"The model in {run.path} has no share of a site {site!r}.{suggestion(site, sites)}")


def _alone(run: RunDirectory, site: str) -> InputError:
    return InputError(f"No other site has images in the model. To remove those of {site}, delete {run.path}.")


def _say_what_stays(settings: Settings, head: GaussianState, site: str, lost: list[str]) -> None:
    say(f"The share of {site} is gone. So are the models of earlier tasks and all that undo could bring back.")
    if lost:
        say(f"No other site had {', '.join(map(repr, lost))}, which the model no longer has.")
    if settings.model.name in PATCH_NETWORKS or head.descriptor.get("patches"):
        say("The patch filters stay as the first task's sites shaped them. Only a new run removes that.")
    if settings.model.adapt:
        say("The backbone stays as the first task's sites adapted it. Only a new run or a new backbone removes that.")
    say(f"{NOT_CALIBRATED_AGAIN} They and the earlier figures were computed with the help of {site}.")
    say(f"Copies and exports of the model keep the share. If {site} takes part in a later extend, it gets a new one.")
    if settings.data.site_folders:
        say(f"To keep it out, move its folder out of {settings.data.path}.")
