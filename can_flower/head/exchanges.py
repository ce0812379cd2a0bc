"""The Gaussian head's options, and the exchanges that feed it and its patch filters."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import torch
from pydantic import Field

from can_flower.config import PATCH_NETWORKS, Count, Fixed, Positive, Settings
from can_flower.head import gaussian
from can_flower.head.triangles import triangle_size
from can_flower.messages import MOST_IMAGES, Bundle
from can_flower.messages.exchange import Combine, Exchange, Expected, Layout, Reveals
from can_flower.models.descriptor import DescriptorOptions
from can_flower.privacy.noise import coarse_deviation_for

Subset = Literal["all", "fitted", "aside"]
"""Of a site's images of a task: those that are set aside to calibrate the head before they enter it, or the rest."""


class HeadOptions(DescriptorOptions):
    head: Fixed[Literal["trained", "gaussian"]] = "trained"
    """``trained``, or the ``gaussian`` head. The personal methods take only the first, and a method without rounds
    only the second."""
    minimum_count: Count = 5
    """A site sends no feature sums of a class of which it has fewer images."""
    drift_ridge: Positive = 0.01
    """The pull of the Gaussian head's drift map towards the identity, times trace/d."""
    shrinkage: Positive = 0.05
    """Added to the diagonal of the Gaussian head's covariance, times trace/d. Lower it when images far outnumber d."""
    cosine: bool = False
    """The Gaussian head scores by angle instead of distance."""


class FeatureSums(Exchange):
    """Sums over a site's images. A class with fewer than ``minimum_count`` of them there enters none."""

    combine: ClassVar[Combine] = "sum"
    reveals = Reveals.FEATURE_SUMS
    with_model = False

    minimum_count: int


class Moments(FeatureSums):
    """Each class's image count and sum of features, and the features' second moments.

    With the last task's feature extractor, also the sums that show how the features have drifted. A site's privacy
    account knows a request by its fields' names as they travel, so those must not change.
    """

    name = "moments"

    descriptor: DescriptorOptions
    classes: int
    width: int
    feature_extractor: Bundle = Field(alias="describer")
    old_feature_extractor: Bundle | None = Field(default=None, alias="old_describer")
    part: Subset = "all"
    set_aside: float = 0

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        special = OwnMoments.needed_by(settings) or NoisyMoments.needed_by(settings)
        return "method.head=gaussian" if settings.method.get("head") == "gaussian" and not special else None

    @property
    def fewest_images(self) -> int:
        """The fewest images that a site must have of a class to sum them."""
        return self.minimum_count

    def minimum_learnt(self) -> int | None:
        return self.fewest_images

    def layout(self) -> Layout:
        shapes = gaussian.moment_shapes(self.classes, self.width, drift=self.old_feature_extractor is not None)
        counts = Expected(shapes["counts"], torch.float64, 0, MOST_IMAGES)
        sums = {name: Expected(shape, gaussian.moment_type(name, self.width)) for name, shape in shapes.items()}
        return sums | {"counts": counts}


class OwnMoments(Moments):
    """The site's moments, for a server that keeps them apart (``method.keep_shares``)."""

    combine = None

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return "method.keep_shares" if settings.method.get("keep_shares") else None


class NoisyMoments(Moments):
    """The moments of features of unit length, with noise (``privacy.epsilon``)."""

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return "a private run" if settings.privacy.epsilon else None

    @property
    def fewest_images(self) -> int:
        """One, since a minimum would let one image decide about others."""
        return 1

    def layout(self) -> Layout:
        """Noise can take a count below zero."""
        return {name: Expected(each.shape, torch.float64) for name, each in super().layout().items()}

    @staticmethod
    def deviation(settings: Settings) -> float:
        """Return the deviation of the noise on a count, and on an entry of the second moment, in one contribution."""
        assert settings.privacy.epsilon
        return coarse_deviation_for(settings.privacy.epsilon, settings.privacy.delta)

    def sensitivity(self) -> Mapping[str, float]:
        return {"counts": 1, "sums": 1, "second": 1}


class LabelCheck(Moments):
    """The moments of a few features, by which the defence compares the sites' classes before they train."""

    name = "label_check"
    combine = None
    required = False

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return "federation.defence=robust" if settings.federation.defence == "robust" else None

    def minimum_learnt(self) -> int | None:
        return None


class PatchSums(FeatureSums):
    """Sums that fit patch filters, in float64: k-means would magnify a rounding that depends on the partition."""

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        if settings.model.name in PATCH_NETWORKS:
            return f"model.name={settings.model.name}"
        return "method.patches" if settings.method.get("patches") else None


class UsableImages(PatchSums):
    """The number of images in the classes that reach the minimum count."""

    name = "usable_images"

    def layout(self) -> Layout:
        return {"count": Expected((), torch.int64, 0, MOST_IMAGES)}


class LayerSums(PatchSums):
    """Sums for one layer, over one of ``folds`` parts of the images, under the ``fitted`` tensors of the network."""

    network: str
    fitted: Bundle
    layer: int
    fold: int
    folds: int
    length: int


class PatchMoments(LayerSums):
    """The count, sum and second moment of a layer's input channels, or of its patches."""

    name = "patch_spread"

    vectors: Literal["channels", "patches"]

    def layout(self) -> Layout:
        return {
            "count": Expected((), torch.float64, 0),
            "sum": Expected((self.length,), torch.float64),
            "second": Expected((triangle_size(self.length),), torch.float64),
        }


class PatchClusters(LayerSums):
    """For each filter, Σ response × patch and Σ response over the patches that it answers most strongly."""

    name = "patch_clusters"

    filters: int

    def layout(self) -> Layout:
        return {
            "sums": Expected((self.filters, self.length), torch.float64),
            "responses": Expected((self.filters,), torch.float64),
        }
