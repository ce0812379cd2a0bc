"""A site's own predictor, as a reply."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from can_flower.messages import Bundle, Payload, prefixed, under


def committee_reply(models: Sequence[Mapping[str, Tensor]], weight: Tensor, bias: Tensor, *, gated: bool) -> Payload:
    """The backbones of these models, side by side under this head."""
    tensors = {"head.weight": weight, "head.bias": bias}
    for index, model in enumerate(models):
        tensors |= prefixed(f"backbone.{index}.", under("backbone.", model))
    return Payload({"members": len(models), "gated": gated}, {"predictor": Bundle.of(tensors)})


NO_COMMITTEE = Payload({"members": 0, "gated": False})
"""From a site that has never had images of any task."""
