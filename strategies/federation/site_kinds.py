"""The three kinds of site, as the server sees them. ``client_app.site.kinds`` has the sites' own view."""

from collections.abc import Collection, Mapping

from can_flower.config import Settings
from can_flower.data.partition import site_folders
from can_flower.data.tasks import Cell, path_of
from can_flower.errors import InputError
from can_flower.messages.envelope import SiteInfo

Descriptions = Mapping[str, SiteInfo]
Fingerprints = dict[str, int]
"""A checksum of the images of each ``site/domain/class``, or of as much of that path as there is."""


class SiteKind:
    """All sites of a run are of one kind, which shows when the first node describes itself."""

    simulated = True
    own_images = True
    """Whether each site has images that no other has, and keeps a record of those that the run has learnt."""

    def __init__(self) -> None:
        self.names: list[str] = []
        """The simulated sites. Deployed sites name themselves."""
        self.partitions: dict[str, int] = {}
        """Each site's number among the partitions of a source, if it has one."""

    def check_settings(self, settings: Settings) -> None:
        """Refuse settings that make no sense for sites of this kind."""

    def count_images(self, sites: Descriptions, classes: Collection[str]) -> int:
        """Count all sites' images of these classes, from what they said before the first task."""
        return sum(site.counts.get(name, 0) for site in sites.values() for name in classes)

    def fingerprints(self, sites: Descriptions) -> Fingerprints:
        """Gather the checksums that the sites gave before the first task. Deployed sites give none."""
        return {}

    def within(self, fingerprints: Fingerprints, cells: Collection[Cell]) -> Fingerprints:
        """Return the fingerprints that belong to these cells."""
        paths = set(map(path_of, cells))
        return {key: checksum for key, checksum in fingerprints.items() if self._path_in(key) in paths}

    def _path_in(self, key: str) -> str:
        return key


class Partitions(SiteKind):
    """Simulated sites among which one source is divided. Until a task begins, each describes the whole source."""

    own_images = False

    def __init__(self, count: int) -> None:
        self.partitions = {f"site-{index + 1}": index for index in range(count)}
        self.names = list(self.partitions)

    def count_images(self, sites: Descriptions, classes: Collection[str]) -> int:
        source = next(iter(sites.values()))
        return sum(source.counts.get(name, 0) for name in classes)

    def fingerprints(self, sites: Descriptions) -> Fingerprints:
        return next(iter(sites.values())).fingerprints


class Folders(SiteKind):
    """Simulated sites, one for each folder under ``data.path``."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self.names = names

    def fingerprints(self, sites: Descriptions) -> Fingerprints:
        return {f"{name}/{path}": each for name, site in sites.items() for path, each in site.fingerprints.items()}

    def _path_in(self, key: str) -> str:
        return key.partition("/")[2]


class Deployed(SiteKind):
    """Sites on their operators' machines, which may leave, come back, and gain or lose images at any time."""

    simulated = False

    def check_settings(self, settings: Settings) -> None:
        if settings.data.source != "folders":
            raise InputError(f"Deployed sites read folders, but data.source is {settings.data.source!r}.")
        if settings.data.site_folders or settings.report.alone:
            raise InputError("data.site_folders and report.alone are for simulation, and these sites are deployed.")
        if settings.federation.slow_sites:
            raise InputError("federation.slow_sites is for simulation, and these sites are deployed.")
        if settings.bad_sites.kind != "none":
            raise InputError("bad_sites is for simulation, and these sites are deployed.")


def simulated_sites(settings: Settings) -> SiteKind:
    """Return the sites that a simulation with these settings has."""
    if settings.data.site_folders:
        return Folders(list(site_folders(settings.data)))
    return Partitions(settings.federation.sites)


def with_site_count(settings: Settings) -> Settings:
    """Return the settings with ``federation.sites`` set to the number of site folders, if the run has such."""
    federation = settings.federation.model_copy(update={"sites": len(simulated_sites(settings).names)})
    return settings.model_copy(update={"federation": federation})
