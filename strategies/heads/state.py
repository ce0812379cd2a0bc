"""What the Gaussian head keeps in a run's checkpoint."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import reduce
from typing import Any

from torch import Tensor

from can_flower.head import gaussian
from can_flower.head.gaussian import Gaussians
from can_flower.head.shrinkage import CANDIDATES
from can_flower.messages import DROPPED, FEATURE_EXTRACTOR, GAUSSIANS, Bundle, Payload

SITE_GAUSSIANS = "share/"
NOISE = "model/noise"
SUMMED = "model/summed"
EXPECTED_ERRORS = "model/expected_errors"


class GaussianState:
    """A typed view of the head's part of the strategy's state."""

    def __init__(self, state: Payload) -> None:
        self._state = state

    @property
    def descriptor(self) -> dict[str, Any]:
        """The options that say what the head sees of an image. The first task fixes them."""
        return self._state.values.get("descriptor", {})

    @descriptor.setter
    def descriptor(self, options: dict[str, Any]) -> None:
        self._state.values["descriptor"] = options

    @property
    def feature_extractor(self) -> Bundle | None:
        """The network whose features the Gaussians are of."""
        return self._state.bundles.get(FEATURE_EXTRACTOR)

    @feature_extractor.setter
    def feature_extractor(self, network: Bundle) -> None:
        self._state.bundles[FEATURE_EXTRACTOR] = network

    @property
    def gaussians(self) -> Gaussians | None:
        """Each class's count and mean, and the scatter that all share."""
        return self._load(GAUSSIANS)

    @gaussians.setter
    def gaussians(self, gaussians: Gaussians) -> None:
        self._store(GAUSSIANS, gaussians)

    @property
    def counts(self) -> Tensor:
        """The number of images behind each class's mean."""
        return self._state.bundles[GAUSSIANS].tensors()["counts"]

    @property
    def dropped(self) -> list[int]:
        """The labels that the published head lacks. Their sums stay, so that any of their images can be taken out."""
        return self._state.values.get(DROPPED, [])

    @property
    def noise_variance(self) -> float:
        """The variance of the noise that each entry of the scatter has gathered, in a private run."""
        return self._state.values.get(NOISE, 0)

    @noise_variance.setter
    def noise_variance(self, variance: float) -> None:
        self._state.values[NOISE] = variance

    @property
    def expected_errors(self) -> list[float]:
        """For each candidate shrinkage, the expected errors on all the images that were ever set aside."""
        return self._state.values.get(EXPECTED_ERRORS, [0.0] * len(CANDIDATES))

    @expected_errors.setter
    def expected_errors(self, errors: list[float]) -> None:
        self._state.values[EXPECTED_ERRORS] = errors

    @property
    def sites(self) -> list[str]:
        """The sites whose own Gaussians are kept apart, in order of name."""
        names = sorted(name for name in self._state.bundles if name.startswith(SITE_GAUSSIANS))
        return [name.removeprefix(SITE_GAUSSIANS) for name in names]

    def of_site(self, site: str) -> Gaussians | None:
        """Return one site's own Gaussians."""
        return self._load(SITE_GAUSSIANS + site)

    def store_site(self, site: str, gaussians: Gaussians) -> None:
        self._store(SITE_GAUSSIANS + site, gaussians)

    def remove_site(self, site: str) -> None:
        del self._state.bundles[SITE_GAUSSIANS + site]

    def rename_site(self, former: str, site: str) -> None:
        if SITE_GAUSSIANS + former in self._state.bundles:
            self._state.bundles[SITE_GAUSSIANS + site] = self._state.bundles.pop(SITE_GAUSSIANS + former)

    def pooled(self) -> Gaussians:
        """Return the Gaussians of all the sites that are kept apart. One that was away lacks the later classes."""
        return reduce(merged, filter(None, map(self.of_site, self.sites)))

    def change(self, change: Callable[[Gaussians], Gaussians]) -> None:
        """Change the Gaussians, and each site's where those are kept, so that no later pooling undoes it."""
        for name in [SITE_GAUSSIANS + site for site in self.sites] or [GAUSSIANS]:
            self._store(name, change(Gaussians(**self._state.bundles[name].tensors())))
        if self.sites:
            self.gaussians = self.pooled()

    def _load(self, name: str) -> Gaussians | None:
        return Gaussians(**bundle.tensors()) if (bundle := self._state.bundles.get(name)) else None

    def _store(self, name: str, gaussians: Gaussians) -> None:
        self._state.bundles[name] = Bundle.of(gaussians._asdict())


class ContributionLog:
    """Whose sums each task has, so that a site that was away can add its own later, once.

    For each task it has the stage, and for each site whether each subset that it was asked for came.
    """

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def record(self, stage: str, task: int, subset: str, asked: Iterable[str], answered: Iterable[str]) -> None:
        """Note which of the sites that were asked for this subset of their images have answered."""
        entry = self._values.setdefault(SUMMED, {}).setdefault(str(task), {"stage": stage, "sites": {}})
        came = dict.fromkeys(asked, False) | dict.fromkeys(answered, True)
        for site in sorted(came):
            entry["sites"].setdefault(site, {})[subset] = came[site]

    def tasks_of(self, stage: str) -> list[int]:
        """Return the tasks of a stage that have any sums."""
        return [int(task) for task, entry in self._values.get(SUMMED, {}).items() if entry["stage"] == stage]

    def missing(self, task: int, site: str) -> list[str]:
        """Return the subsets of a site's images that a task still lacks."""
        subsets = self._values[SUMMED][str(task)]["sites"].get(site, {})
        if subsets.get("all"):
            return []
        if not any(subsets.values()):
            return ["all"]
        return [subset for subset, came in subsets.items() if not came and subset != "all"]

    def uncounted(self, stages: Collection[str]) -> dict[str, list[tuple[str, int]]]:
        """Return, for each site, the tasks of these stages that have none of its sums, though it may have sent them."""
        tasks: dict[str, list[tuple[str, int]]] = {}
        for site, stage, task in self._absences():
            if stage in stages:
                tasks.setdefault(site, []).append((stage, task))
        return tasks

    def _absences(self) -> Iterator[tuple[str, str, int]]:
        for task, entry in self._values.get(SUMMED, {}).items():
            for site in sorted(site for site, subsets in entry["sites"].items() if not any(subsets.values())):
                yield site, entry["stage"], int(task)


def merged(*both: Gaussians) -> Gaussians:
    """Pool two sets of Gaussians, either of which may lack the other's last classes."""
    return gaussian.merge(*sorted(both, key=lambda each: len(each.counts)))
