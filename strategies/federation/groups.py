"""Whose answers the server sees only together: each site's alone, or under masks those of a group as one sum."""

import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from can_flower.config import Settings
from can_flower.console import track, warn
from can_flower.errors import FederationError
from can_flower.messages import ANSWER, CENSUS, FEWEST_IN_A_SUM, SEALED, Bundle, Payload, Tensors, prefixed, under
from can_flower.messages.census import Census, Unmask
from can_flower.messages.envelope import Masks
from can_flower.messages.exchange import Exchange, Expected, Layout, checked, layout_of_a_sum
from can_flower.privacy import masking
from strategies.federation.arrivals import Punctual, Reader
from strategies.federation.attempt import Attempt, Requests
from strategies.federation.delivery import MALFORMED
from strategies.federation.totals import Contribution, aggregate

Group = tuple[str, ...]


class SingleSites:
    """Each site is a group of its own."""

    def form(self, attempt: Attempt, requests: Requests) -> Requests:
        """Put the sites into groups, and return the requests of those that have one."""
        return requests

    def collect(self, attempt: Attempt, requests: Requests, arrivals: Punctual) -> Iterator[Contribution]:
        """Ask the sites, and yield each group's answer."""
        for site, answer in _answers(attempt, requests, arrivals, attempt.exchange.read):
            yield Contribution((site,), answer)


class MaskedGroups(SingleSites):
    """Sites mask their answers within a group, so that only the sum of the whole group means anything.

    An attempt has three steps: any censuses, the masked answers, and the seeds of the sites' own masks. A site that is
    lost before the third makes the attempt void, and no seed is asked for. One that is lost then still counts.
    """

    def __init__(self, size: int | None) -> None:
        self.size = size
        self._seen_alone: set[tuple[str, int]] = set()

    def form(self, attempt: Attempt, requests: Requests) -> Requests:
        roster = attempt.roster
        sites = sorted(site for site in requests if site in roster.nodes and roster.descriptions[site].public_key)
        for site in sorted(requests.keys() - sites):
            attempt.lose(site, "it has sent no key for secure sums" if site in roster.nodes else "absent")
        if len(sites) < min(FEWEST_IN_A_SUM, attempt.invited):
            cause = f"A secure sum needs {FEWEST_IN_A_SUM} sites, and only these can give one: {sites}."
            if attempt.required:
                raise attempt.shortfall(cause)
            warn(f"{cause} The run goes on without.")
            return {}
        if len(sites) == 1:
            self._warn_of_lone_site(sites[0], attempt.task.index)
        name = uuid.uuid4().hex
        size = self.size if attempt.exchange.combine else None
        for group in grouped(sites, sorted(roster.descriptions), size):
            keys = {site: roster.descriptions[site].public_key for site in group}
            proofs = {site: proof for site in group if (proof := roster.descriptions[site].proof)}
            attempt.masks |= dict.fromkeys(group, Masks(attempt=name, keys=keys, proofs=proofs))
        return {site: requests[site] for site in sites}

    def collect(self, attempt: Attempt, requests: Requests, arrivals: Punctual) -> Iterator[Contribution]:
        relayed = _take_censuses(attempt)
        if attempt.void:
            return
        requests = {site: request | relayed[site] for site, request in requests.items()}
        if not attempt.exchange.combine:
            yield from super().collect(attempt, requests, arrivals)
            return
        totals, sealed = _add_masked_replies(attempt, requests, arrivals)
        attempt.void = len(attempt.states) < len(requests)
        if attempt.void or len(attempt.states) < attempt.quorum:
            return
        seeds = _gather_seeds(attempt, sealed)
        for group in list(totals):
            words = totals.pop(group)
            for site in group:
                masking.add_stream(words.values(), seeds[site], subtract=True)
            total = partial(_decoded, words, attempt.exchange.summed_layouts(), len(group))
            yield Contribution(group, attempt.exchange.read_sum(total, len(group)))

    def _warn_of_lone_site(self, site: str, task: int) -> None:
        if (site, task) not in self._seen_alone:
            self._seen_alone.add((site, task))
            warn(f"Only {site} has anything to add to a sum of task {task + 1}, so masks cannot hide its part.")


def groups_for(settings: Settings) -> SingleSites:
    """Return the kind of groups that the settings ask for."""
    federation = settings.federation
    return MaskedGroups(federation.group_size) if federation.secure_sums else SingleSites()


def grouped(sites: Sequence[str], known: Sequence[str], size: int | None) -> list[Group]:
    """Cut the known sites into groups of this size, and return those of each that are among ``sites``.

    The last group takes the remainder, and a site that is left alone in its group joins the one beside it.
    """
    if not sites:
        return []
    count = max(1, len(known) // size) if size else 1
    fixed: list[list[str]] = [[] for _ in range(count)]
    for place, site in enumerate(known):
        if site in sites:
            fixed[min(place // (size or 1), count - 1)].append(site)
    groups: list[list[str]] = []
    for members in filter(None, fixed):
        if groups and min(len(members), len(groups[-1])) < FEWEST_IN_A_SUM:
            groups[-1] += members
        else:
            groups.append(members)
    return [tuple(members) for members in groups]


def _answers(attempt: Attempt, requests: Requests, arrivals: Punctual, read: Reader) -> Iterator[tuple[str, Any]]:
    """Return the usable answers, and show the progress of a sum."""
    answers = arrivals.collect(attempt, requests, read)
    return track(answers, f"Sites' {attempt.exchange.name}", len(requests)) if attempt.in_turn else answers


def _take_censuses(attempt: Attempt) -> dict[str, Payload]:
    """Take the exchange's censuses, and return what each site is to be relayed of them."""
    relayed = dict.fromkeys(attempt.masks, Payload())
    for census in attempt.exchange.censuses() if attempt.masks else ():
        assert isinstance(census, Census)
        step, request = attempt.step(census), census.request()
        requests = {site: request | earlier for site, earlier in relayed.items()}
        replies = dict(Punctual(attempt.roster).collect(step, requests, partial(_masked_words, census)))
        if len(replies) < len(requests):
            attempt.states, attempt.void = step.states, True
            break
        for group in _groups(attempt):
            relayed |= {site: relayed[site] | each for site, each in _relays(census, group, replies).items()}
    return relayed


def _relays(census: Census, group: Group, replies: dict[str, tuple[Tensors, torch.Tensor]]) -> dict[str, Payload]:
    """Return, for each site of a group, the group's masked answers and the seeds that were sealed for that site."""
    answers = [under(f"{ANSWER}:", replies[site][0]) for site in group]
    if not census.verified:
        answers = [aggregate(zip(group, answers, strict=True))]
    words = prefixed("words/", {name: torch.stack([each[name] for each in answers]) for name in answers[0]})
    sealed = torch.stack([_resized(replies[site][1], len(group)) for site in group])
    return {
        site: Payload(bundles={CENSUS + census.name: Bundle.of(words | {"seeds": sealed[:, place]})})
        for place, site in enumerate(group)
    }


def _add_masked_replies(
    attempt: Attempt, requests: Requests, arrivals: Punctual
) -> tuple[dict[Group, Tensors], dict[str, torch.Tensor]]:
    """Return each group's sum of masked words, which wraps round at 64 bits, and each site's sealed shares."""
    totals: dict[Group, Tensors] = {}
    sealed = {}
    for site, (words, shares) in _answers(attempt, requests, arrivals, partial(_masked_words, attempt.exchange)):
        sealed[site] = shares
        if total := totals.get(group := attempt.group_of(site)):
            for name, each in words.items():
                total[name] += each
        else:
            totals[group] = words
    return totals, sealed


def _gather_seeds(attempt: Attempt, sealed: dict[str, torch.Tensor]) -> dict[str, bytes]:
    """Return the seed of each site's own mask: from the site, or if it is lost from its neighbours' shares."""
    answers = _ask_for_seeds(attempt, {site: Unmask() for site in sealed})
    seeds = {site: masking.as_bytes(answer["seed"]) for site, answer in answers.items()}
    holders = {
        site: masking.neighbours(site, attempt.masks[site].keys) for site in sorted(sealed.keys() - seeds.keys())
    }
    shares: dict[str, dict[str, str]] = {}
    for lost, neighbours in holders.items():
        for neighbour, share in zip(neighbours, _resized(sealed[lost], len(neighbours)), strict=True):
            shares.setdefault(neighbour, {})[lost] = masking.as_bytes(share).hex()
    answers = _ask_for_seeds(attempt, {site: Unmask(sealed=shares[site]) for site in shares.keys() & seeds.keys()})
    for lost, neighbours in holders.items():
        opened = {place: answers[site][f"share/{lost}"] for place, site in enumerate(neighbours) if site in answers}
        seed = masking.join_seed({place: masking.as_bytes(each) for place, each in opened.items()}, len(neighbours))
        if seed is None:
            raise attempt.shortfall(f"The mask of {lost} cannot be taken off: too few of its neighbours have answered.")
        seeds[lost] = seed
    return seeds


def _ask_for_seeds(attempt: Attempt, requests: dict[str, Unmask]) -> dict[str, Tensors]:
    """Return the answers that fit each site's own request."""
    step = attempt.step(Unmask())
    payloads = {site: request.request() for site, request in requests.items()}
    replies = dict(Punctual(attempt.roster).collect(step, payloads, lambda reply: reply))
    answers = {}
    for site, reply in replies.items():
        try:
            answers[site] = requests[site].read(reply)
        except MALFORMED as error:
            attempt.drop(site, error.with_traceback(None))
    return answers


def _groups(attempt: Attempt) -> list[Group]:
    return sorted({tuple(masks.keys) for masks in attempt.masks.values()})


def _masked_words(exchange: Exchange, reply: Payload) -> tuple[Tensors, torch.Tensor]:
    """Return a masked reply's words in order of name, and what it has sealed. Only their shapes can be checked."""
    words: Tensors = {}
    for part, layout in sorted(exchange.summed_layouts().items()):
        masked = {name: Expected(each.shape, torch.int64) for name, each in layout.items()}
        words |= {f"{part}:{name}": each for name, each in checked(reply.bundles[part].tensors(), masked).items()}
    sealed = {"sealed": Expected((range(10_001), masking.SEALED_WORDS), torch.int64)}
    return words, checked(reply.bundles[SEALED].tensors(), sealed)["sealed"]


def _resized(sealed: torch.Tensor, rows: int) -> torch.Tensor:
    """Return exactly so many sealed rows. Those that a site has not sent will not open."""
    return torch.nn.functional.pad(sealed, (0, 0, 0, rows - len(sealed)))


def _decoded(words: Tensors, layouts: dict[str, Layout], sites: int, part: str, divisor: int) -> Tensors:
    """Return one part of the sum of so many sites' words, over a divisor, if it is within the declared bounds."""
    layout = layouts[part]
    if divisor == 1:
        layout = layout_of_a_sum(layout, sites)
    if masking.seems_clipped(under(f"{part}:", words), sites):
        warn("A secure sum reaches the end of its range, so a site may have clipped its part. Its log would say so.")
    try:
        return checked(masking.from_fixed_point(under(f"{part}:", words), layout, divisor), layout)
    except ValueError as error:
        raise FederationError(f"The secure sum is spoilt, and its masks hide by which site: {error}.") from None
