"""A scenario: a few commands on one run directory, and the signs that they have used the feature in question."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from benchmarks.compare.child import Loss, Moment
from benchmarks.compare.outcome import Outcome

TRAINING_COMMANDS = ("run", "resume", "extend")

Signs = Mapping[str, Callable[[Outcome], object]]
"""Statements about an outcome, each with the function that says whether it is true."""


@dataclass(frozen=True)
class Scenario:
    """A step is a command without its run directory. The first is a ``run``, which starts from the preset ``demo``."""

    name: str
    steps: Sequence[str]
    signs: Signs = field(default_factory=dict)
    loss: Loss | None = None

    @property
    def killed_step(self) -> int:
        return max(index for index, step in enumerate(self.steps) if step.split()[0] in TRAINING_COMMANDS)

    @property
    def kills(self) -> list[Moment]:
        return ["mid-task", "between-tasks"] if "method.name=closed-form" in self.steps[0].split() else ["mid-task"]

    def with_settings(self, overrides: Sequence[str]) -> Self:
        """Add settings to the first step. Of two values for a key, the later one stays."""
        words = {word.partition("=")[0]: word for word in [*self.steps[0].split(), *overrides]}
        return replace(self, steps=(" ".join(words.values()), *self.steps[1:]))

    def missing_signs(self, outcome: Outcome) -> list[str]:
        return [statement for statement, holds in self.signs.items() if not holds(outcome)]
