"""Following the sites' corrections, erasures and departures in the Gaussian head, by one signed difference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from can_flower.data.tasks import Task
from can_flower.head import gaussian
from can_flower.head.amendments import Amendment, OwnAmendment
from can_flower.head.gaussian import Gaussians
from can_flower.messages import Tensors
from can_flower.messages.envelope import Correction
from can_flower.models.descriptor import DescriptorOptions
from strategies.defence import sums, suspects
from strategies.federation.attempt import DeadEndError
from strategies.federation.loop import Federation
from strategies.heads.state import GaussianState

IMPOSSIBLE = (
    "After the sites' corrections and erasures the head would have sums that no images could give, so none was made. "
    "A site is broken, or has declared pictures as learnt that were not."
)
NOTHING_LEFT = "With these erasures the model would have no image left, so none was made. Delete the run instead."


class Amended(NamedTuple):
    """How many images an amendment has changed."""

    corrected: int = 0
    erased: int = 0
    taken_out: int = 0
    """Those that have left the model to hide the erased ones, and come back with new images of their class."""


def terms_of(state: GaussianState, sites: Federation) -> dict[str, Any]:
    """Return the fields of ``Differing`` that say which pictures can be amended."""
    network = state.feature_extractor.digest if state.feature_extractor else ""
    return {"network": network, "scaled": sorted(suspects.reduced(sites.defence.state.values))}


def fewest_amended(sites: Federation) -> int:
    """Return the minimum count of an amendment. Sites that share one source have nothing to hide from each other."""
    return sites.settings.method["minimum_count"] if sites.roster.kind.own_images else 1


def amend(state: GaussianState, sites: Federation, task: Task, corrections: Sequence[Correction]) -> Amended:
    """Ask the sites for what has to leave the head or change its class, and change the Gaussians by that."""
    before, extractor = state.gaussians, state.feature_extractor
    assert before and extractor
    request = (OwnAmendment if OwnAmendment in sites.exchanges else Amendment)(
        corrections=list(corrections),
        minimum_count=fewest_amended(sites),
        descriptor=DescriptorOptions.pick(state.descriptor),
        feature_extractor=extractor,
        labels=len(task.names),
        width=before.means.shape[1],
        **terms_of(state, sites),
    )
    if request.combine:
        answers = [total] if (total := sites.total(request, list(sites.roster.nodes), task=task)) else []
        state.gaussians = _changed(before, total, request, task) if total else before.padded(request.labels)
    else:
        by_site = sites.each(request, sorted(sites.roster.nodes.keys() & state.sites), task=task)
        for site, answer in by_site.items():
            share = state.of_site(site)
            assert share
            state.store_site(site, _changed(share, answer, request, task))
        answers = list(by_site.values())
        state.gaussians = state.pooled().padded(request.labels)
    if not state.counts.any():
        raise DeadEndError(NOTHING_LEFT)
    corrected, erased, left = (
        sum(int(each[name].sum()) for each in answers) for name in ("corrected", "erased", "counts")
    )
    return Amended(corrected, erased, left - erased)


def _changed(before: Gaussians, amendment: Tensors, request: Amendment, task: Task) -> Gaussians:
    former = [label for label, _ in request.corrections]
    present = [task.labels[name] for _, name in request.corrections]
    after = gaussian.amended(before, gaussian.signed_change(amendment, former, present))
    if not (sums.possible(amendment) and sums.possible_after(before, after)):
        raise DeadEndError(IMPOSSIBLE)
    return after
