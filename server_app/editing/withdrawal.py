"""``withdraw``: a Gaussian head without one site's contribution."""

from pathlib import Path

from can_flower.config import PATCH_NETWORKS, Settings
from can_flower.console import say
from can_flower.data.tasks import registry
from can_flower.errors import InputError, suggestion
from can_flower.messages import Payload
from server_app.editing import names
from server_app.editing.edits import NOT_CALIBRATED_AGAIN, open_finished, record_edit, store_head
from strategies.heads.state import GaussianState


def withdraw(path: Path, site: str, backbone: str | None = None) -> None:
    """Solve the head from the other sites' sums, and delete every file that has this site's."""
    with open_finished(path) as run:
        state = Payload(run.checkpoint.values, run.bundles())
        head = GaussianState(state)
        sites = head.sites
        if not sites:
            raise InputError(
                f"The run in {path} has not kept the sites' shares apart. "
                "withdraw needs one that was made with method.name=closed-form and method.keep_shares=true."
            )
        if site not in sites:
            raise InputError(f"The model in {path} has no share of a site {site!r}.{suggestion(site, sites)}")
        classes = registry(run.manifest.tasks)
        before = head.counts.tolist()
        head.remove_site(site)
        if len(sites) == 1 or not (pooled := head.pooled()).counts.any():
            raise InputError(f"No other site has images in the model. To remove those of {site}, delete {path}.")
        gaussians = pooled.padded(len(classes))
        head.gaussians = gaussians
        lost = [name for name, was, now in zip(classes, before, gaussians.counts, strict=True) if was and not now]
        names.name_labels(run, names.retire(run, lost, "withdrawn"))
        for stage in (stage for stage in run.manifest.stages if stage.settings.data.site_folders):
            stage.fingerprints = {key: each for key, each in stage.fingerprints.items() if key.split("/")[0] != site}
        record_edit(run, "withdraw", site=site, classes=lost, accuracy_before=run.checkpoint.overall_accuracy[-1])
        run.clear_cache()
        store_head(run, state, backbone, withdrawn=site)
    _say_what_stays(run.manifest.settings, head, site, lost)


def _say_what_stays(settings: Settings, head: GaussianState, site: str, lost: list[str]) -> None:
    say(f"The share of {site} is gone. So are the models of earlier tasks and all that undo could bring back.")
    if lost:
        say(f"No other site had {', '.join(map(repr, lost))}, which the model no longer has.")
    if settings.model.name in PATCH_NETWORKS or head.descriptor.get("patches"):
        say("The patch filters stay as the first task's sites shaped them. Only a new run removes that.")
    say(f"{NOT_CALIBRATED_AGAIN} They and the earlier figures were computed with the help of {site}.")
    say(f"Copies and exports of the model keep the share. If {site} takes part in a later extend, it gets a new one.")
    if settings.data.site_folders:
        say(f"To keep it out, move its folder out of {settings.data.path}.")
