"""What FedWeIT's halves share: which weights are decomposed."""

from torch import Tensor

from can_flower.models.classifier import Classifier


def body_weights(model: Classifier) -> dict[str, Tensor]:
    """The backbone's matrices and kernels. All else is kept whole for each task."""
    return {name: each for name, each in model.named_parameters() if name.startswith("backbone.") and each.ndim > 1}


def by_channel(values: Tensor, like: Tensor) -> Tensor:
    """One value for each output channel, shaped to multiply a layer."""
    return values.view(-1, *[1] * (like.ndim - 1))
