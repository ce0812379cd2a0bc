"""The sites as a strategy sees them: names that can be asked things."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic

from can_flower.console import track
from can_flower.data.tasks import Task
from can_flower.errors import FederationError
from can_flower.head.exchanges import Moments
from can_flower.messages import ANSWER, FEWEST_IN_A_SUM, MODEL, Payload, Tensors
from can_flower.messages.envelope import Description
from can_flower.messages.exchange import Question
from can_flower.models.classifier import Classifier
from strategies.defence.watch import Parts, Watch
from strategies.federation.aggregate import aggregate
from strategies.federation.masked import MaskedSum
from strategies.federation.masked_round import MaskedRound
from strategies.federation.roster import Roster
from strategies.federation.round import Answer, Round

Requests = Mapping[str, Payload]


@dataclass(frozen=True)
class Exchange(Generic[Answer]):
    """A question besides training. The learner's ``answer_<name>`` replies.

    ``read`` turns a reply into an answer, or raises ``ValueError`` to drop it.
    A ``required`` exchange needs the quorum; any other makes do with the answers that come.
    """

    name: str
    read: Callable[[Payload], Answer]
    required: bool = False


class Sites:
    def __init__(self, roster: Roster, model: Classifier, state: Payload | None = None) -> None:
        """``state`` is the strategy's, in which suspects are noted."""
        self.watch = Watch(roster, state or Payload())
        self.roster, self.model, self.settings = roster, model, roster.delivery.envelope.settings
        self.summed: list[str] = []
        """The sites that answered the last ``total`` or ``each``, with any that the defence left out."""
        self._insisting = True

    @property
    def task(self) -> Task:
        return self.roster.task

    @property
    def names(self) -> list[str]:
        """The sites that are present and have images of this task, in order of name."""
        return self.roster.present

    def global_model(self) -> Payload:
        return Payload(bundles={MODEL: self.model.pack(self.settings.federation.transport)})

    def round(self, kind: str, read: Callable[[Payload], Answer], required: bool, **fields: Any) -> Round[Answer]:
        return Round(self.roster, self.global_model, kind, read, required, fields)

    def ask(self, exchange: Exchange[Answer], requests: Requests) -> dict[str, Answer]:
        """Send each named site its request, and return the usable answers in order of name."""
        asking = self.round("query.exchange", exchange.read, exchange.required, exchange=exchange.name)
        return asking.run(lambda: requests, dict)

    def each(self, question: Question, to: Requests | None = None) -> dict[str, Tensors]:
        """Each site's own answer. ``to`` has the sites to ask, with what else each gets; by default all holders.

        The answers of a site that the defence leaves out are not among them. Sums of features go to ``watch.each``.
        """
        assert not question.terms.combined, f"The server may have only the {question.terms.combined} of these answers."
        answers = self._asking(question).run(partial(self._requests, question, to), dict)
        self.summed = list(answers)
        return answers if isinstance(question, Moments) else dict(self.watch.trusted(answers.items()))

    @contextmanager
    def looking_back(self, task: Task) -> Iterator[None]:
        """Meanwhile, questions are about this earlier task, and need no quorum."""
        now, self.roster.task, self._insisting = self.task, task, False
        try:
            yield
        finally:
            self.roster.task, self._insisting = now, True

    def total(self, question: Question, to: Requests | None = None, repeat: int | None = None) -> Tensors:
        """The sum or the mean of the answers, as the question declares. It is empty if there are none."""
        assert question.terms.combined, "These answers are not declared to be added up."
        if self.settings.federation.secure_sums:
            return self._masked_total(question, to, repeat)
        add_up = partial(self._plain_total, question, to, repeat)
        if isinstance(question, Moments):
            return self.watch.total(add_up, drift=question.old_describer is not None)
        return add_up(self.watch.trusted if question.terms.combined == "mean" else self.watch.without_left_out)

    def _plain_total(
        self, question: Question, to: Requests | None, repeat: int | None, passed: Callable[[Parts], Parts]
    ) -> Tensors:
        weight = (lambda site: 1) if question.terms.combined == "mean" else None
        title, asked = f"Sites' {question.terms.name or 'scores'}", len(self.roster.holders if to is None else to)
        asking = replace(self._asking(question, repeat), in_turn=True)
        requests = partial(self._requests, question, to)
        total = asking.run(requests, lambda parts: aggregate(passed(track(parts, title, asked)), weight))
        self.summed = asking.counted
        return total

    def masked_round(self, kind: str, masked: MaskedSum, required: bool, **fields: Any) -> MaskedRound[Tensors]:
        return MaskedRound(self.roster, self.global_model, kind, masked.read, required, fields, in_turn=True)

    def _masked_total(self, question: Question, to: Requests | None, repeat: int | None = None) -> Tensors:
        terms, masked = question.terms, MaskedSum({ANSWER: question.layout()})
        asking = self.masked_round(terms.kind, masked, terms.required, exchange=terms.name, repeat=repeat)
        asking.part = f"{getattr(question, 'part', '')} {getattr(question, 'set_aside', '')}"
        asking.run(partial(self._requests, question, to), masked.gather)
        self.summed = asking.counted
        return masked.total(ANSWER, len(self.summed) if terms.combined == "mean" else 1) if self.summed else {}

    def total_and_each(self, question: Question, name: str, to: Requests) -> tuple[Tensors, Tensors]:
        """The sum of answers that the server may also see one by one, and each site's tensor of this name.

        Under secure sums there is the sum alone.
        """
        assert not question.terms.combined, f"The server may have only the {question.terms.combined} of these answers."
        if self.settings.federation.secure_sums:
            return self._masked_total(question, to), {}

        def gather(parts: Iterable[tuple[str, Tensors]]) -> tuple[Tensors, Tensors]:
            own: Tensors = {}
            return aggregate((site, part | {name: own.setdefault(site, part[name])}) for site, part in parts), own

        return replace(self._asking(question), in_turn=True).run(partial(self._requests, question, to), gather)

    def _asking(self, question: Question, repeat: int | None = None) -> Round[Tensors]:
        terms = question.terms
        return self.round(
            terms.kind, question.read, terms.required and self._insisting, exchange=terms.name, repeat=repeat
        )

    def _requests(self, question: Question, to: Requests | None) -> Requests:
        """Every holder is asked, present or not: its images may never be seen again, so an absence must be named."""
        common = question.request() | (self.global_model() if question.terms.with_model else Payload())
        return dict.fromkeys(self.roster.holders, common) if to is None else {site: common | to[site] for site in to}

    def describe(self) -> None:
        """Ask the simulated sites what they hold."""
        describing = self.round("query.describe", lambda reply: Description.model_validate(reply.values), False)
        self.roster.descriptions |= describing.run(lambda: dict.fromkeys(self.roster.nodes, Payload()), dict)

    def images(self) -> dict[str, list[int]]:
        """For each site that holds some, how many images it has of each of the task's classes."""
        descriptions = self.roster.descriptions
        return {site: descriptions[site].images_of(self.task) for site in self.roster.holders if site in descriptions}

    def begin(self, task: Task) -> None:
        roster = self.roster
        roster.task = task
        if roster.shares:
            self.describe()
        roster.wait_for_quorum()
        if not roster.holders:
            raise FederationError(f"No site has images of task {task.index + 1}, such as {task.history[-1][0]!r}.")
        if self.settings.federation.secure_sums and len(roster.holders) < FEWEST_IN_A_SUM:
            cause = f"only {' and '.join(roster.holders)} can bring images of task {task.index + 1}"
            raise FederationError(f"A secure sum needs {FEWEST_IN_A_SUM} sites, but {cause}.")

    def close(self) -> None:
        """Have the sites delete their decoded images. Any that does not is named."""
        self.roster.refresh()
        closing = self.round("query.close", lambda reply: reply, False)
        closing.run(lambda: dict.fromkeys(self.roster.descriptions, Payload()), dict)
