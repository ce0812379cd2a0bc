"""A frozen backbone under the Gaussian head: one exchange per task, and no gradient steps."""

from typing import Literal

from can_flower.config import OUR_NETWORKS, PATCH_NETWORKS, Fixed, Settings
from can_flower.console import warn
from can_flower.errors import UnsupportedError
from can_flower.messages import GAUSSIANS
from can_flower.models.descriptor import DescriptorKind
from can_flower.models.patches import Patches
from strategies.continual import ContinualStrategy
from strategies.heads.adapting import adapt
from strategies.heads.patch_filters import FilterFitting


class ClosedFormStrategy(ContinualStrategy):
    class Options(ContinualStrategy.Options):
        head: Literal["gaussian"] = "gaussian"
        descriptor: DescriptorKind = "stages"
        keep_shares: Fixed[bool] = False
        """The server keeps each site's sums apart, so that a site can withdraw."""

    @classmethod
    def adapt_settings(cls, settings: Settings) -> Settings:
        """For a patch network, refuse hidden layers and use its features as they are."""
        if settings.model.name not in PATCH_NETWORKS:
            return settings
        if settings.model.hidden_layers:
            raise UnsupportedError(f"{settings.model.name} takes no model.hidden_layers, since none would be trained.")
        # Their features are the pooled maps of every stage already.
        return settings.model_copy(update={"method": settings.method | {"descriptor": "features"}})

    def before_task(self) -> None:
        """Before a backbone's first task, fit its patch filters, adapt it, or warn of random weights."""
        if GAUSSIANS in self.state.bundles:
            return
        if isinstance(self.model.backbone, Patches):
            FilterFitting(self.model.backbone, self.sites, self.options.minimum_count).fit()
        elif self.settings.model.adapt:
            adapt(self.model, self.sites, self.options.minimum_count)
        elif self.settings.model.name in OUR_NETWORKS:
            warn(f"{self.settings.model.name} keeps its random weights. The preset `dinov2` has a trained network.")
