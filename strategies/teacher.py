"""For methods that distil from the previous task's global model."""

from can_flower.messages import TEACHER, Payload
from strategies.continual import ContinualStrategy


def keep_teacher(strategy: ContinualStrategy) -> None:
    strategy.state.bundles[TEACHER] = strategy.model.pack(strategy.settings.federation.transport)


def teacher_and(strategy: ContinualStrategy, *others: str) -> Payload:
    """The teacher and these other bundles that the last task left in the state. The first task has none."""
    names = (TEACHER, *others) if strategy.task.old_count else ()
    return Payload(bundles={name: strategy.state.bundles[name] for name in names})


class TeacherStrategy(ContinualStrategy):
    def payload(self, site: str) -> Payload:
        return teacher_and(self)

    after_task = keep_teacher
