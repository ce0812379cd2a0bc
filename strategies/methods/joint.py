"""The upper bound: every class at once."""

from can_flower.data.tasks import registry
from strategies.continual import ContinualStrategy


class JointStrategy(ContinualStrategy):
    def plan(self, tasks: list[list[str]]) -> list[list[str]]:
        return [registry(tasks)]
