"""The exchanges that go with masked sums: censuses before them, and ``Unmask`` after."""

from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from can_flower.config import Count, Settings
from can_flower.data.tasks import Task
from can_flower.messages import Tensors
from can_flower.messages.exchange import Combine, Exchange, Expected, Layout, Reveals
from can_flower.privacy.masking import SEED_BYTES

SIZE_BINS = 32
"""Up to this minimum count, a census tells every smaller count apart."""


class Census(Exchange):
    """A masked sum that only the sites can read. The server relays it with the request that follows.

    Each site seals its own mask's seed for the others, and never reveals it to the server.
    """

    combine: ClassVar[Combine] = "sum"
    reveals = Reveals.SCORES
    with_model = False
    verified: ClassVar[bool] = True
    """Whether each site gets every reply and can tell that none was changed. Otherwise it gets only their sum."""

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return "federation.secure_sums" if settings.federation.secure_sums and not settings.privacy.epsilon else None


class Unmask(Exchange):
    """The seed of the site's own mask on its last sum, and its shares of the seeds of neighbours that are lost."""

    name = "unmask"
    combine = None
    reveals = Reveals.NOTHING
    required = False
    with_model = False

    sealed: dict[str, Annotated[str, Field(pattern="^[0-9a-f]{96}$")]] = Field(default_factory=dict)
    """By lost neighbour, the share that it sealed for this site."""

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return "federation.secure_sums" if settings.federation.secure_sums else None

    def layout(self) -> Layout:
        words = Expected((SEED_BYTES // 8,), torch.int64)
        return {"seed": words} | {f"share/{site}": words for site in self.sealed}


class ClassCounts(Census):
    """For each of the task's classes, whether the site has the minimum count of it, and if not how many persons."""

    name = "class_counts"

    classes: Count
    minimum_count: Count

    def fits(self, task: Task) -> bool:
        return self.classes == len(task.classes)

    def layout(self) -> Layout:
        return {
            "large": Expected((self.classes,), torch.int64, 0, 1),
            "small": Expected((self.classes,), torch.int64, 0, self.minimum_count - 1),
            "sizes": Expected((self.classes, self._bins), torch.int64, 0, 1),
        }

    def histogram(self, counts: Tensor) -> Tensors:
        """Return a site's answer, from its count of persons in each class."""
        large = counts >= self.minimum_count
        small = counts * ~large
        sizes = torch.nn.functional.one_hot(small * self._bins // self.minimum_count, self._bins)
        return {"large": large.long(), "small": small, "sizes": sizes}

    def admitted(self, counts: Tensor, total: Tensors) -> Tensor:
        """Return, for each class, whether a site with these counts adds its images, given all sites' histograms.

        Sites below the minimum do if the sum, less any one site's part, still covers the minimum count.
        """
        highest_bin = ((total["sizes"] > 0) * torch.arange(self._bins)).amax(1)
        largest_small = ((highest_bin + 1) * self.minimum_count - 1) // self._bins
        beside_the_largest = total["small"] - largest_small * (total["large"] == 0)
        small_join = (total["large"] >= 2) | (beside_the_largest >= self.minimum_count)
        return (counts >= self.minimum_count) | small_join

    @property
    def _bins(self) -> int:
        return min(self.minimum_count, SIZE_BINS)
