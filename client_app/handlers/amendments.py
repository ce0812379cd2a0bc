"""A site's part in making the model agree with its folder: counting what differs, and sending the difference."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch

from can_flower.console import say, warn
from can_flower.data.images import ImageSet
from can_flower.errors import RefusalError
from can_flower.head import gaussian
from can_flower.head.amendments import Admitted, Amendment, Backlog, Correcting, CorrectionCounts, Differing, Rebuild
from can_flower.head.gaussian import MomentSums
from can_flower.messages import Bundle, Tensors
from can_flower.messages.exchange import answers
from can_flower.models.descriptor import DescriptorOptions
from can_flower.storage.ledger import UNKNOWN, Batch, Ledger, State
from can_flower.training.loop import outputs
from can_flower.training.transfers import on_host
from client_app.guard.given_sums import GivenSums
from client_app.guard.masks import census_total
from client_app.handlers.moments import admitted_classes
from client_app.learners.base import frozen_model
from client_app.site import recording
from client_app.site.context import Site
from client_app.site.differences import Differences
from client_app.site.features import parts_of

BARE = (
    "The site has too few other pictures to hide those that it erases. By subtracting, the server can arrive at a sum "
    "of features over fewer than {} persons."
)


@answers(Backlog)
def backlog(site: Site, request: Backlog) -> Tensors:
    """Count the pictures that the model does not agree with."""
    found = _differences(site, request)
    corrected = np.any([np.zeros_like(found.learnt), *map(found.moved, request.corrections)], axis=0)
    unwanted, erasable = found.erased, found.erasable()
    if _is_leaving(site):
        unwanted, erasable = found.learnt, _in_total(found, site.ledgers.own)
    counts = {
        "new": site.images.count_unlearnt(request.classes),
        "corrected": (corrected & found.exact).sum(),
        "stale": (corrected & ~found.exact).sum(),
        "erased": erasable.sum(),
        "stuck": (unwanted & ~erasable).sum(),
    }
    return {name: torch.tensor(int(count)) for name, count in counts.items()}


@answers(CorrectionCounts)
def correction_counts(site: Site, request: CorrectionCounts) -> Tensors:
    """Return the histogram of the site's counts of persons in each pair of classes."""
    found = _differences(site, request)
    movable = (found.movable(each, request.minimum_count) for each in request.corrections)
    return request.histogram(torch.tensor(list(map(found.count_persons, movable))))


@answers(Admitted)
def admitted(site: Site, request: Admitted) -> Tensors:
    """Count what would enter a sum, without computing any feature."""
    classes, _ = admitted_classes(site, [request.class_census()])
    moves = _admitted_moves(site, request, _differences(site, request))
    corrections = torch.tensor([int(each.sum()) for each in moves], dtype=torch.long)
    return {"images": classes[site.training_images.labels.cpu()].sum(), "corrections": corrections}


@answers(Amendment)
def amendment(site: Site, request: Amendment) -> Tensors:
    """Return the sums of the pictures that leave the model or change their class, and enter that in the ledger."""
    ledger = site.ledgers.own
    found = _differences(site, request)
    found.exact &= found.labels < request.labels
    sums_of = partial(_sums, site, request.feature_extractor, request.descriptor, request.width, found)
    moves = _admitted_moves(site, request, found)
    pairs = np.full(len(found.labels), UNKNOWN)
    for place, moved in enumerate(moves):
        pairs[moved] = place
    moved_sums = sums_of(pairs != UNKNOWN, pairs, len(moves))
    if _is_leaving(site) and (total := _in_total(found, ledger)).any():
        erased = taken = total
        answer = cast(MomentSums, recording.own_total(site, ledger))
        GivenSums(site).release(ledger.entries["picture"][total])
    else:
        erased = found.erasable()
        taken, is_hidden = found.with_cover(erased, request.minimum_count)
        if not is_hidden:
            warn(BARE.format(request.minimum_count))
        answer = sums_of(taken, found.labels, request.labels)
    answer["erased"] = torch.tensor(int(erased.sum()))
    answer |= {"corrected": moved_sums["counts"].long(), "corrected_sums": moved_sums["sums"]}

    former = [label for label, _ in request.corrections]
    present = [site.task.labels[name] for _, name in request.corrections]
    entries = ledger.entries.copy()
    entries["label"][pairs != UNKNOWN] = np.array(present, dtype=int)[pairs[pairs != UNKNOWN]]
    hiding = entries[taken & ~erased]
    hiding["state"] = State.TAKEN_OUT
    ledger = Ledger(ledger.header, entries).without(taken).with_batch(Batch(task=site.task.index), hiding)
    recording.store(site, ledger, gaussian.signed_change(answer, former, present))
    site.amended = entries["picture"][taken | (pairs != UNKNOWN)]
    _log_amendment(site, corrected=int((pairs != UNKNOWN).sum()), erased=int(erased.sum()), taken_out=len(hiding))
    return answer


@answers(Rebuild)
def rebuild(site: Site, request: Rebuild) -> None:
    """Enter the declared pictures under today's labels, in place of what an earlier release has noted of them."""
    if (declared := site.instructions.declared()) is None:
        raise RefusalError("its operator has declared no pictures as learnt.")
    images, task, ledger = site.images, site.task, site.ledgers.own
    rows, held_out = images.declared_rows(declared, task)
    entries = images.entries(rows, task)
    entries["since"], entries["state"][held_out] = 0, State.HELD_OUT
    replaced = (ledger.entries["label"] == UNKNOWN) & np.isin(ledger.entries["picture"], entries["picture"])
    network = request.feature_extractor
    batch = Batch(task=0, network=network.digest if network else "", bfloat16=site.compute.bfloat16)
    ledger, sums = ledger.without(replaced).with_batch(batch, entries), None
    if network and request.descriptor:
        learnt = images.select(rows[~held_out], task)
        parts = [(batch, learnt)] if len(learnt) else []
        sums = _sums_of_parts(site, network, request.descriptor, request.width, parts, len(task.names))
    recording.store(site, ledger, sums, rebuilt=True)
    site.disclosure["rebuilt"] = len(rows)
    if site.node.name:
        say(f"The ledger is rebuilt, from {len(rows):,} pictures that were declared as learnt.")


def _differences(site: Site, request: Differing) -> Differences:
    return Differences(site.images, site.ledgers.own, "" if site.name in request.scaled else request.network)


def _is_leaving(site: Site) -> bool:
    return site.instructions.is_leaving(site.envelope.run)


def _in_total(found: Differences, ledger: Ledger) -> np.ndarray:
    """Mark the pictures of the site's own total, if all of it is of the head's network."""
    networks = {batch.network for batch in ledger.header.batches} - {""}
    return found.exact & bool(ledger.header.total and len(networks) == 1)


def _admitted_moves(site: Site, request: Correcting, found: Differences) -> list[np.ndarray]:
    """Mark, for each pair of classes, the corrected pictures that may enter the sum. The others wait."""
    moves = [found.movable(each, request.minimum_count) for each in request.corrections]
    for census in request.correction_census():
        counts = torch.tensor(list(map(found.count_persons, moves)))
        may_enter = census.admitted(counts, census_total(site, census, correction_counts)).tolist()
        moves = [moved & each for moved, each in zip(moves, may_enter, strict=True)]
    return moves


def _sums(
    site: Site,
    weights: Bundle,
    descriptor: DescriptorOptions,
    width: int,
    found: Differences,
    chosen: np.ndarray,
    rows: np.ndarray,
    length: int,
) -> MomentSums:
    """Return the moments of the chosen entries, given each one's row of so many."""
    parts = [(found.batches[batch], images) for batch, images in found.by_batch(chosen, rows)]
    return _sums_of_parts(site, weights, descriptor, width, parts, length)


@torch.no_grad()
def _sums_of_parts(
    site: Site,
    weights: Bundle,
    descriptor: DescriptorOptions,
    width: int,
    parts: Sequence[tuple[Batch, ImageSet]],
    length: int,
) -> MomentSums:
    """Return the moments of images with the features that they had in their batch: its precision, and its zeros."""
    shapes = gaussian.moment_shapes(length, width, drift=False).items()
    device = site.compute.device
    if frozen_model("features", weights, site.settings, site.compute, descriptor).width != width:
        raise RefusalError("the sums that the server asks for do not fit its network.")
    sums = {name: torch.zeros(shape, dtype=gaussian.moment_type(name, width), device=device) for name, shape in shapes}
    for batch, images in parts:
        compute = replace(site.compute, bfloat16=batch.bfloat16)
        network = frozen_model("features", weights, site.settings, compute, descriptor)
        kept = batch.kept_features(width).to(device)
        gaussian.measure(
            ((each.labels, outputs(network.backbone, each) * kept, None) for each in parts_of(images)), sums
        )
    return on_host(sums)


def _log_amendment(site: Site, **counts: int) -> None:
    site.disclosure |= counts
    if site.node.name and any(counts.values()):
        say("Sent an amendment: {corrected:,} corrected, {erased:,} erased, {taken_out:,} taken out.".format(**counts))
