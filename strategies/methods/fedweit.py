"""FedWeIT (Yoon et al., ICML 2021) on the server: a base averaged by channel, and a store of task weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from can_flower.config import Settings
from can_flower.errors import UnsupportedError
from can_flower.messages import Bundle, Payload
from can_flower.methods.fedweit import body_weights, by_channel
from strategies.parts.committees import CommitteeStrategy
from strategies.replies import Update, check_tensors, read_like
from strategies.sites import Exchange


def masked_mean(layers: Sequence[Tensor], masks: Sequence[Tensor]) -> Tensor:
    """Each channel's mean over the sites that sent it, or 0 if none did."""
    sent = [by_channel(mask.bool().float(), layer) for layer, mask in zip(layers, masks, strict=True)]
    total = torch.stack([layer * mask for layer, mask in zip(layers, sent, strict=True)]).sum(0)
    return total / torch.stack(sent).sum(0).clamp(min=1)


class FedweitStrategy(CommitteeStrategy):
    @classmethod
    def adapt_settings(cls, settings: Settings) -> Settings:
        if settings.model.frozen:
            raise UnsupportedError("fedweit decomposes the backbone's weights, and with model.frozen none is trained.")
        return settings

    def payload(self, site: str) -> Payload:
        return Payload(bundles={"adaptives": self.state.bundles["adaptives"]} if self.task.index else {})

    def check_reply(self, reply: Payload) -> None:
        shapes = {name: each.shape[:1] for name, each in body_weights(self.model).items()}
        check_tensors(reply.bundles["masks"].tensors(), shapes)

    def combine(self, updates: dict[str, Update]) -> dict[str, Tensor]:
        weights, masks = (
            super().combine(updates),
            [update.payload.bundles["masks"].tensors() for update in updates.values()],
        )
        for name in body_weights(self.model):
            weights[name] = masked_mean(
                [update.weights[name] for update in updates.values()], [each[name] for each in masks]
            )
        return weights

    def after_task(self) -> None:
        """Each site's task weights are handed to all during the next task."""
        like = body_weights(self.model)
        exchange = Exchange("end", lambda reply: read_like(reply.bundles["adaptive"], like), required=True)
        adaptives = self.ask_all(exchange).values()
        self.state.bundles["adaptives"] = Bundle.of(
            {name: torch.stack([each[name] for each in adaptives]) for name in like}
        )
