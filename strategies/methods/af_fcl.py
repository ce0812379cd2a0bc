"""AF-FCL (Wuerkaixi et al., ICLR 2024) on the server. The companion is the flow."""

from can_flower.config import Settings
from can_flower.errors import UnsupportedError
from can_flower.messages import COMPANION, Payload
from can_flower.methods.af_fcl import Flow, FlowOptions
from strategies.teacher import TeacherStrategy

HIDDEN_LAYERS = 2


class AfFclStrategy(TeacherStrategy):
    class Options(TeacherStrategy.Options, FlowOptions):
        pass

    FROZEN = ("flow_width",)
    options: Options

    @classmethod
    def adapt_settings(cls, settings: Settings) -> Settings:
        """Replayed features need layers above them to train."""
        if settings.model.frozen:
            raise UnsupportedError("af-fcl trains layers between the backbone and the head, which model.frozen stops.")
        model = settings.model.model_copy(update={"hidden_layers": settings.model.hidden_layers or HIDDEN_LAYERS})
        return settings.model_copy(update={"model": model})

    def before_task(self) -> None:
        self.share_companion(Flow(self.model.width, self.options.flow_width, len(self.task.names)))

    def payload(self, site: str) -> Payload:
        old_flow = {"old flow": self.state.bundles["old flow"]} if self.task.old_count else {}
        return super().payload(site) | Payload(bundles=old_flow)

    def after_task(self) -> None:
        super().after_task()
        self.state.bundles["old flow"] = self.state.bundles[COMPANION]
