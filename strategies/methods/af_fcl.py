"""AF-FCL (Wuerkaixi et al., ICLR 2024) on the server. The companion is the flow."""

from can_flower.config import Settings
from can_flower.messages import COMPANION, Payload
from can_flower.methods.af_fcl import Flow, FlowOptions
from strategies.continual import ContinualStrategy
from strategies.teacher import keep_teacher, teacher_and

HIDDEN_LAYERS = 2


class AfFclStrategy(ContinualStrategy):
    class Options(ContinualStrategy.Options, FlowOptions):
        pass

    @classmethod
    def adapt_settings(cls, settings: Settings) -> Settings:
        """Give the model hidden layers if it has none, since replayed features need layers above them to train."""
        model = settings.model.model_copy(update={"hidden_layers": settings.model.hidden_layers or HIDDEN_LAYERS})
        return settings.model_copy(update={"model": model})

    def before_task(self) -> None:
        self.share_companion(Flow(self.model.width, self.options.flow_width, len(self.task.names)))

    def payload(self, site: str) -> Payload:
        return teacher_and(self, "old flow")

    def after_task(self) -> None:
        keep_teacher(self)
        self.state.bundles["old flow"] = self.state.bundles[COMPANION]
