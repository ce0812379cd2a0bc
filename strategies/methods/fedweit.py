"""FedWeIT (Yoon et al., ICML 2021) on the server: a base averaged by channel, and a store of task weights."""

from typing import Any, Literal

import torch
from torch import Tensor

from can_flower.messages import ANSWER, MODEL, Bundle, Payload, Tensors
from can_flower.methods.fedweit import Adaptives, body_shapes, by_channel
from strategies.continual import ContinualStrategy
from strategies.federation.totals import Totals


def masked_mean(total: Tensor, senders: Tensor) -> Tensor:
    """Return each channel's mean over the sites that sent it, or 0 if none did."""
    return total / by_channel(senders.clamp(min=1), total)


class FedweitStrategy(ContinualStrategy):
    class Options(ContinualStrategy.Options):
        head: Literal["trained"] = "trained"

    def payload(self, site: str) -> Payload:
        return Payload(bundles={"adaptives": self.state.bundles["adaptives"]} if self.task.index else {})

    def round_fields(self) -> dict[str, Any]:
        return {"shapes": body_shapes(self.model)}

    def next_weights(self, totals: Totals) -> Tensors:
        sums = totals.sum(MODEL)
        senders = totals.sum(ANSWER)
        return totals.mean(MODEL) | {name: masked_mean(sums[name], senders[name]) for name in senders}

    def after_task(self) -> None:
        """Collect each site's task-adaptive weights, which all sites receive during the next task."""
        shapes = body_shapes(self.model)
        requests = {site: self.payload(site) for site in self.sites.roster.holders}
        answers = self.sites.each(Adaptives(shapes=shapes), requests).values()
        stacked = {name: torch.stack([each[name] for each in answers]) for name in shapes}
        self.state.bundles["adaptives"] = Bundle.of(stacked)
