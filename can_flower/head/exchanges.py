"""The Gaussian head's options, and the exchanges that feed it and its patch filters."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

import torch
from pydantic import Field

from can_flower.config import PATCH_NETWORKS, Count, Fixed, Positive, Settings, Whole
from can_flower.data.split import KeptBack
from can_flower.data.tasks import Task
from can_flower.head import gaussian
from can_flower.head.triangles import triangle_size
from can_flower.messages import MOST_IMAGES, Bundle
from can_flower.messages.census import Census, ClassCounts
from can_flower.messages.exchange import Combine, Exchange, Expected, Layout, Reveals
from can_flower.models.descriptor import DescriptorOptions
from can_flower.models.patches import RECIPES, Recipe
from can_flower.privacy.noise import coarse_deviation_for

Subset = Literal["all", "fitted", "aside"]
"""Of a site's images of a task: those that are set aside to calibrate the head before they enter it, or the rest."""


class HeadOptions(DescriptorOptions):
    head: Fixed[Literal["trained", "gaussian"]] = "trained"
    """``trained``, or the ``gaussian`` head. The personal methods take only the first, and a method without rounds
    only the second."""
    minimum_count: Count = 5
    """The fewest images behind any sum of a class's features, or of scores. Under masks that is over all sites."""
    drift_ridge: Positive = 0.01
    """The pull of the Gaussian head's drift map towards the identity, times trace/d."""
    shrinkage: Positive | Literal["auto"] = 0.05
    """Added to the diagonal of the Gaussian head's covariance, times trace/d, or with ``layers`` times each feature's
    own variance. Lower it when images far outnumber d. With ``auto``, ``closed-form`` chooses it on the images that
    calibrate."""
    cosine: bool = False
    """The Gaussian head scores by angle instead of distance."""


class FeatureSums(Exchange):
    """Sums over a site's images. No class enters with fewer than ``minimum_count`` of them in the sum."""

    combine: ClassVar[Combine] = "sum"
    reveals = Reveals.FEATURE_SUMS
    with_model = False

    minimum_count: Count

    def subject(self) -> str | None:
        return self.name


class TaskFeatures(Exchange):
    """A request about the features of a site's images of the task, or of a subset of them.

    A site's privacy account knows a request by its fields' names as they travel, so those must not change.
    """

    descriptor: DescriptorOptions
    classes: Count
    width: Count
    minimum_count: Count
    feature_extractor: Bundle = Field(alias="describer")
    old_feature_extractor: Bundle | None = Field(default=None, alias="old_describer")
    """The last task's, if the features have drifted since."""
    part: Subset = "all"
    set_aside: KeptBack = 0

    def fits(self, task: Task) -> bool:
        return self.classes == len(task.classes)

    def class_census(self) -> list[ClassCounts]:
        """Return the census of classes. Images that are set aside need none, since each site's reach the minimum."""
        return [] if self.part == "aside" else [ClassCounts(classes=self.classes, minimum_count=self.minimum_count)]


class ActiveFeatures(TaskFeatures, Census):
    """For each feature, how many of the site's images make it active, up to the minimum count."""

    name = "active_features"

    def layout(self) -> Layout:
        networks = 2 if self.old_feature_extractor else 1
        return {"active": Expected((networks, self.width), torch.int64, 0, self.minimum_count)}


class Moments(TaskFeatures, FeatureSums):
    """Each class's image count and sum of features, and the features' second moments.

    With the last task's feature extractor, also the sums that show how the features have drifted.
    """

    name = "moments"

    sparse: bool = False
    """Whether features can be exactly zero. A row of the second moment then shows the images that make its feature
    active, so a feature that fewer than ``minimum_count`` do is left out of the sum."""
    tallied: bool = False
    """Whether the answer also counts the images that are ``offered``, and those that are set ``aside``."""

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        special = OwnMoments.needed_by(settings) or NoisyMoments.needed_by(settings)
        return "method.head=gaussian" if settings.method.get("head") == "gaussian" and not special else None

    def layout(self) -> Layout:
        shapes = gaussian.moment_shapes(self.classes, self.width, drift=self.old_feature_extractor is not None)
        counts = Expected(shapes["counts"], torch.float64, 0, MOST_IMAGES)
        sums = {name: Expected(shape, gaussian.moment_type(name, self.width)) for name, shape in shapes.items()}
        tallies = {"offered": counts._replace(shape=()), "aside": counts._replace(shape=())} if self.tallied else {}
        return sums | {"counts": counts} | tallies

    def censuses(self) -> Sequence[Exchange]:
        return [*self.class_census(), *([self.feature_census()] if self.sparse else [])]

    def feature_census(self) -> ActiveFeatures:
        return ActiveFeatures(**{name: getattr(self, name) for name in TaskFeatures.model_fields})


class OwnMoments(Moments):
    """The site's moments, for a server that keeps them apart (``method.keep_shares``)."""

    combine = None

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return "method.keep_shares" if settings.method.get("keep_shares") else None


class NoisyMoments(Moments):
    """The moments of features of unit length, with noise (``privacy.epsilon``)."""

    teaches = True

    sparse: Literal[False] = Field(default=False, exclude=True)
    tallied: Literal[False] = Field(default=False, exclude=True)
    part: Literal["all"] = "all"

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return "a private run" if settings.privacy.epsilon else None

    def layout(self) -> Layout:
        """Noise can take a count below zero."""
        return {name: Expected(each.shape, torch.float64) for name, each in super().layout().items()}

    def fits(self, task: Task) -> bool:
        """Noise does not cover the sums of drift."""
        return super().fits(task) and not self.old_feature_extractor

    def class_census(self) -> list[ClassCounts]:
        """Noise stands in for the minimum count, which would let one image decide about others."""
        return []

    @staticmethod
    def deviation(settings: Settings) -> float:
        """Return the deviation of the noise on a count, and on the second moment's diagonal, in one contribution."""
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
        compared = settings.federation.defence == "robust" and not settings.federation.secure_sums
        return "federation.defence=robust" if compared else None


class PatchSums(FeatureSums):
    """Sums that fit patch filters, in float64: k-means would magnify a rounding that depends on the partition."""

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        if settings.model.name in PATCH_NETWORKS:
            return f"model.name={settings.model.name}"
        return "method.patches" if settings.method.get("patches") else None


class UsableImages(PatchSums):
    """The number of the site's images that may enter these sums."""

    name = "usable_images"

    def layout(self) -> Layout:
        return {"count": Expected((), torch.int64, 0, MOST_IMAGES)}


class LayerSums(PatchSums):
    """Sums for one layer, over one of ``folds`` parts of the images, under the ``fitted`` tensors of the network."""

    network: str
    fitted: Bundle
    layer: Literal[0, 1]
    fold: Whole
    folds: Count
    length: Count

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.network][self.layer]

    def fits(self, task: Task) -> bool:
        """Vectors of another length could be whole images, which their second moment would show."""
        return self.network in RECIPES and self.fold < self.folds and self.length == self._vector_length()

    def _vector_length(self) -> int:
        return self.recipe.kernel**2 * self.recipe.channels

    def subject(self) -> str | None:
        return f"{self.name} {self.layer} {self.length}"


class PatchMoments(LayerSums):
    """The count, sum and second moment of a layer's input channels, or of its patches."""

    name = "patch_spread"

    vectors: Literal["channels", "patches"]

    def _vector_length(self) -> int:
        if self.vectors == "patches":
            return super()._vector_length()
        return RECIPES[self.network][0].filters if self.layer else self.recipe.channels

    def layout(self) -> Layout:
        return {
            "count": Expected((), torch.float64, 0),
            "sum": Expected((self.length,), torch.float64),
            "second": Expected((triangle_size(self.length),), torch.float64),
        }


class PatchClusters(LayerSums):
    """For each filter, Σ response × patch and Σ response over the patches that it answers most strongly."""

    name = "patch_clusters"

    filters: Count

    def fits(self, task: Task) -> bool:
        return super().fits(task) and self.filters == self.recipe.filters

    def layout(self) -> Layout:
        return {
            "sums": Expected((self.filters, self.length), torch.float64),
            "responses": Expected((self.filters,), torch.float64),
        }
