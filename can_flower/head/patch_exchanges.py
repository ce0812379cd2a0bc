"""The exchanges by which the sites fit patch filters together.

Every answer is a sum, in float64: k-means would magnify a coarser rounding, which depends on the partition.
"""

from typing import Literal

import torch

from can_flower.head.triangles import triangle_size
from can_flower.messages import Bundle
from can_flower.messages.exchange import MOST_IMAGES, Expected, Layout, Question


class UsableImages(Question, name="usable_images", combined="sum", with_model=False):
    """How many images are of classes that reach the minimum count. No other image enters a sum."""

    minimum_count: int

    def layout(self) -> Layout:
        return {"count": Expected((), torch.int64, 0, MOST_IMAGES)}


class AboutLayer(Question):
    """Of one of ``folds`` parts of the images, under the ``fitted`` tensors of the network."""

    minimum_count: int
    network: str
    fitted: Bundle
    layer: int
    fold: int
    folds: int
    length: int


class PatchSpread(AboutLayer, name="patch_spread", combined="sum", with_model=False):
    """The count, sum and second moment of the channels at each place of a layer's input, or of its patches."""

    vectors: Literal["channels", "patches"]

    def layout(self) -> Layout:
        return {
            "count": Expected((), torch.float64, 0),
            "sum": Expected((self.length,), torch.float64),
            "second": Expected((triangle_size(self.length),), torch.float64),
        }


class PatchClusters(AboutLayer, name="patch_clusters", combined="sum", with_model=False):
    """For each filter, Σ response × patch and Σ response over the patches that it answers most strongly."""

    filters: int

    def layout(self) -> Layout:
        return {
            "sums": Expected((self.filters, self.length), torch.float64),
            "responses": Expected((self.filters,), torch.float64),
        }
