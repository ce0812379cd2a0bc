"""Two small strategies that several methods share: one keeps a teacher, and one tells the sites that a task ends."""

from can_flower.messages import TEACHER, Payload
from can_flower.messages.training import End
from strategies.continual import ContinualStrategy


def keep_teacher(strategy: ContinualStrategy) -> None:
    """Store the task's final global model, as the teacher of the next."""
    strategy.state.bundles[TEACHER] = strategy.model.pack(strategy.settings.federation.transport)


def teacher_and(strategy: ContinualStrategy, *others: str) -> Payload:
    """Return the teacher and these other bundles that the last task left in the state. The first task has none."""
    names = (TEACHER, *others) if strategy.task.old_count else ()
    return Payload(bundles={name: strategy.state.bundles[name] for name in names})


class TeacherStrategy(ContinualStrategy):
    """Sends the last task's global model to the sites as ``teacher``."""

    def payload(self, site: str) -> Payload:
        return teacher_and(self)

    after_task = keep_teacher


class EndingStrategy(ContinualStrategy):
    """Lets the sites work on a finished task's images while those are still there."""

    def after_task(self) -> None:
        self.sites.each(End())
