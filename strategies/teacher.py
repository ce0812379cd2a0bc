"""For methods that distil from the previous task's global model."""

from can_flower.messages import Payload
from strategies.continual import ContinualStrategy


class TeacherStrategy(ContinualStrategy):
    def payload(self, site: str) -> Payload:
        return Payload(bundles={"teacher": self.state.bundles["teacher"]} if self.task.old_count else {})

    def after_task(self) -> None:
        self.state.bundles["teacher"] = self.model.pack(self.settings.federation.transport)
