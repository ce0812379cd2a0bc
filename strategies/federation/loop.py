"""``Federation``: the sites as a strategy sees them, and the one loop of every exchange."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from can_flower.console import warn
from can_flower.data.tasks import Task
from can_flower.errors import FederationError, InputError
from can_flower.head.amendments import Amendment, Rebuild
from can_flower.messages import MODEL, Payload, Tensors
from can_flower.messages.exchange import Exchange
from can_flower.messages.reports import Close, Describe
from can_flower.messages.training import Train
from can_flower.methods.table import method_of
from can_flower.models.classifier import Classifier
from strategies.defence.screens import Defence
from strategies.federation.arrivals import Punctual
from strategies.federation.attempt import Attempt, QuorumError, Requests
from strategies.federation.groups import MaskedGroups, SingleSites, groups_for
from strategies.federation.late import arrivals_for
from strategies.federation.roster import Roster, quorum_size
from strategies.federation.totals import Contribution, aggregate, name_of

Recipients = Iterable[str] | Requests | Callable[[], Requests] | None
"""The sites to ask: their names, or each one's addition to the request, or a function that chooses them anew for
each attempt. ``None`` asks every site that has images of the task, present or not, so that an absence is named."""


class Federation:
    """Asks the sites, and returns the ``total`` of their answers or ``each`` of them.

    Three parts are chosen once from the settings: when replies count (``arrivals``), whose answers the server sees
    only together (``groups``), and which answers are trusted (``defence``).
    """

    def __init__(self, roster: Roster, model: Classifier, state: Payload) -> None:
        self.roster = roster
        self.model = model
        self.settings = roster.delivery.envelope.settings
        self.exchanges = method_of(self.settings).exchanges_under(self.settings)
        self.arrivals = arrivals_for(roster, state)
        self.groups = groups_for(self.settings)
        self.masked = isinstance(self.groups, MaskedGroups)
        self.defence = Defence(roster, model, state)
        self.answered: dict[str, str] = {}
        """The sites that answered the last exchange, trusted or not, each with the name of its contribution."""

    @property
    def task(self) -> Task:
        return self.roster.task

    @property
    def names(self) -> list[str]:
        """The sites that are present and have images of this task, in order of name."""
        return self.roster.present

    @property
    def knows_counts(self) -> bool:
        """Whether ``images`` has what the minimum count goes by. Masks hide that, and with groups it is persons."""
        return not (self.masked or self.roster.grouped)

    @property
    def minimum_scored(self) -> int:
        """The fewest images behind a score. Simulated sites whose replies are not masked have nothing to hide."""
        return self.settings.method["minimum_count"] if self.masked or not self.roster.simulated else 1

    def total(
        self,
        exchange: Exchange,
        to: Recipients = None,
        *,
        task: Task | None = None,
        repeat: int | None = None,
        observe: Callable[[Contribution], None] | None = None,
    ) -> Tensors:
        """Return the sum or the mean of the answers, as the exchange declares, or nothing if none came.

        An exchange about an earlier ``task`` needs no quorum. ``repeat`` numbers the exchanges of one kind within a
        task, so that each has its own randomness. ``observe`` sees each contribution before it is added.
        """
        assert exchange.combine, f"{type(exchange).__name__} declares combine = None, so there is no total."
        attempt = self._attempt(exchange, task, repeat=repeat, in_turn=True)

        def add(contributions: Iterator[Contribution]) -> Tensors:
            sites = {}

            def parts() -> Iterator[tuple[str, Tensors]]:
                for contribution in contributions:
                    if observe:
                        observe(contribution)
                    sites[contribution.name] = len(contribution.sites)
                    yield contribution.name, contribution.answer

            return aggregate(parts(), sites.__getitem__ if exchange.combine == "mean" else None)

        return self._gather(attempt, to, add, self.arrivals)

    def each(
        self,
        exchange: Exchange,
        to: Recipients = None,
        *,
        task: Task | None = None,
        round: int = 0,
        arrivals: Punctual | None = None,
    ) -> dict[str, Any]:
        """Return the trusted answers by site, in order of name. A masked round has one, for all its sites.

        A caller that has delivered the messages itself gives their replies as ``arrivals``.
        """
        only_summed = exchange.combine and not isinstance(exchange, Train)
        assert not only_summed, f"The server may have only the {exchange.combine} of these answers."

        def by_name(contributions: Iterator[Contribution]) -> dict[str, Any]:
            return {contribution.name: contribution.answer for contribution in contributions}

        return self._gather(self._attempt(exchange, task, round=round), to, by_name, arrivals or self.arrivals)

    def invite(self, exchange: Exchange, to: Recipients, *, round: int = 0) -> tuple[Attempt, Requests]:
        """Take the loop's first step alone, for a caller that delivers the messages itself."""
        attempt = self._attempt(exchange, None, round=round)
        return attempt, self._groups_of(exchange).form(attempt, self._requests(attempt, to))

    def global_model(self) -> Payload:
        """Return the global model as it travels."""
        return Payload(bundles={MODEL: self.model.pack(self.settings.federation.transport)})

    def images(self) -> dict[str, list[int]]:
        """Return how many images each site that holds some has of each of the task's classes."""
        descriptions = self.roster.descriptions
        return {site: descriptions[site].images_of(self.task) for site in self.roster.holders if site in descriptions}

    def describe(self, task: Task | None = None) -> None:
        """Ask the sites what they hold: of the current task, or with ``Task([])`` of any."""
        describe = next(kind for kind in self.exchanges if issubclass(kind, Describe))
        self.roster.descriptions |= self.each(describe(), self.roster.nodes.keys(), task=task)

    def begin(self, task: Task) -> None:
        """Turn to a task, and see that enough sites have images of it."""
        roster = self.roster
        roster.task = task
        if roster.kind.partitions:
            self.describe()
        roster.wait_for_quorum()
        if not roster.holders:
            raise FederationError(f"No site has images of task {task.index + 1}, such as {task.history[-1][0]!r}.")

    def close(self) -> None:
        """Have the sites delete their decoded images. Any that does not is named."""
        self.roster.refresh()
        self.each(Close(finished=not self.roster.delivery.envelope.on_tests), self.roster.descriptions.keys())

    def _gather(
        self, first: Attempt, to: Recipients, add: Callable[[Iterator[Contribution]], Any], arrivals: Punctual
    ) -> Any:
        """Run attempts until one counts. In each, answers arrive, are grouped, screened and added."""
        groups = self._groups_of(first.exchange)
        screen = self.defence.screen(first)
        attempts_left = arrivals.attempts(first)
        requests: Requests | None = None
        while True:
            if requests is None:
                if first.required:
                    self.roster.require_quorum()
                requests = self._requests(first, to)
                first = replace(first, invited=len(requests), quorum=self._quorum(first, len(requests)))
            attempt = replace(first)
            try:
                contributions = groups.collect(attempt, groups.form(attempt, requests), arrivals)
                result = add(screen.admit(contributions))
                attempt.require_quorum()
            except QuorumError as error:
                attempts_left -= 1
                if not attempts_left:
                    raise
                warn(f"{error}\nTrying again when enough sites are present.")
                requests = result = None
                continue
            if attempt.void:
                warn("The masks of a lost site do not cancel, so that sum is void.")
                requests = {site: requests[site] for site in attempt.states}
                continue
            result = screen.judge(result)
            if result is None:  # A sum holds one answer at a time, so to take a site out of it, all are asked again.
                requests = None
                continue
            self.roster.delivery.accept(attempt.states)
            self._commit_ledgers(attempt)
            self.answered = {site: name_of(attempt.group_of(site)) for site in attempt.states}
            return result

    def _commit_ledgers(self, attempt: Attempt) -> None:
        """Let the revisions of the answers that have counted count too. A late reply to a round will do so."""
        of_the_task = not isinstance(attempt.exchange, Amendment | Rebuild)
        excluded = self.defence.excluded(attempt.task) if of_the_task else ()
        counted = {
            site for site in attempt.ledgers if (site in attempt.states or attempt.round) and site not in excluded
        }
        task = attempt.task.index if of_the_task else None
        self.roster.delivery.commit({site: attempt.ledgers[site] for site in sorted(counted)}, task)

    def _attempt(self, exchange: Exchange, task: Task | None, **terms: Any) -> Attempt:
        if type(exchange) not in self.exchanges:
            raise InputError(f"The method asks for {type(exchange).__name__}, which is not among its `exchanges`.")
        required = exchange.required and task is None
        return Attempt(self.roster, exchange, task or self.task, required, self.global_model, **terms)

    def _groups_of(self, exchange: Exchange) -> SingleSites:
        return self.groups if exchange.combine or exchange.censuses() else SingleSites()

    def _requests(self, attempt: Attempt, to: Recipients) -> Requests:
        exchange = attempt.exchange
        recipients = self._holders(exchange) if to is None else to() if callable(to) else to
        common = exchange.request() | (self.global_model() if exchange.with_model else Payload())
        additions = recipients if isinstance(recipients, Mapping) else dict.fromkeys(recipients, Payload())
        return {site: common | additions[site] for site in self.defence.askable(attempt, additions)}

    def _holders(self, exchange: Exchange) -> list[str]:
        """Return the sites with images of the task, and under masks for sums of features all that are present.

        The sites of such a sum then do not depend on who has what, and one site's classes do not stand out.
        """
        others = self.roster.nodes if self.masked and exchange.subject() else ()
        return sorted({*self.roster.holders, *others})

    def _quorum(self, attempt: Attempt, invited: int) -> int:
        if attempt.round:
            unasked = self.defence.excluded(attempt.task).intersection(self.roster.holders) if self.masked else ()
            return quorum_size(self.settings.federation.quorum, self.roster.round_size - len(unasked))
        if isinstance(attempt.exchange, Describe):
            return invited
        return min(self.roster.quorum, invited) if attempt.required else 0
