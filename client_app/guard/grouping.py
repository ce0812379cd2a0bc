"""Who a deployed site's persons are. A server that could choose would make one person count many times."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel

from can_flower.config import DataSettings
from can_flower.data.dataset import Dataset
from can_flower.errors import InputError, RefusalError
from can_flower.storage.files import write_atomically
from client_app.guard.policy import Policy

Reader = Callable[[DataSettings], Dataset]


class Grouping(BaseModel):
    """The settings that decide which images are one person's. With ``domains``, folders mean something else."""

    group: str
    domains: bool


@dataclass(frozen=True)
class OwnGrouping:
    """The grouping of the site's policy, or else the first that has found any groups, which ``record`` then keeps."""

    policy: Policy | None
    record: Path

    def load(self, asked: DataSettings, read: Reader) -> Dataset:
        """Return the site's images under the settings that the server asks for, but in the site's own groups."""
        if self.policy and self.policy.group:
            own = Grouping(group=self.policy.group, domains=self.policy.domains)
        elif self.record.exists():
            own = Grouping.model_validate_json(self.record.read_bytes())
        else:
            return self._load_first(asked, read)
        has_groups = own.group != "none"
        if has_groups and own.domains != asked.domains:
            cause = f"its images are grouped under data.domains={str(own.domains).lower()}, and the run has the other"
            raise RefusalError.by_policy("domains", f"{cause}. The site can set both `group` and `domains`")
        dataset = _read_grouped(asked, own.group, read)
        if has_groups and dataset.groups is None:
            cause = "its images should have groups, and this run finds none. If so, the site can set `group: none`"
            raise RefusalError.by_policy("group", cause)
        return dataset

    def _load_first(self, asked: DataSettings, read: Reader) -> Dataset:
        """Take the groups that are plain, and only for want of those the server's.

        The server's ``top`` is never taken, since it makes classes of folders that may be named for persons.
        """
        if asked.group in ("auto", "none", "top"):
            return self._kept(_read_grouped(asked, "auto", read), "auto", asked)
        with suppress(InputError):  # The server's choice may settle what is not plain.
            if (dataset := _read_grouped(asked, "auto", read)).groups is not None:
                return self._kept(dataset, "auto", asked)
        return self._kept(read(asked), asked.group, asked)

    def _kept(self, dataset: Dataset, group: str, asked: DataSettings) -> Dataset:
        if dataset.groups is not None:
            write_atomically(self.record, Grouping(group=group, domains=asked.domains).model_dump_json().encode())
        return dataset


def _read_grouped(asked: DataSettings, group: str, read: Reader) -> Dataset:
    """Read the images in these groups, with a warning if the server has asked for others."""
    dataset = read(asked.model_copy(update={"group": group}))
    if asked.group in ("auto", group) or (asked.group == "none" and dataset.groups is None):
        return dataset
    warning = f"The run has data.group={asked.group}, but this site goes by {group}. Its policy's `group` sets that."
    return replace(dataset, warnings=(*dataset.warnings, warning))
