"""How a SuperNode was started: its ``--node-config``."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field

from can_flower.config import Count, ModelSettings, Section, Settings, is_own_backbone
from can_flower.errors import RefusalError


def _absolute(path: Path) -> Path:
    if not path.expanduser().is_absolute():
        raise ValueError(f"{path} must be an absolute path.")
    return path.expanduser()


def _backbone(address: str) -> str:
    if not is_own_backbone(address):
        raise ValueError(f"it must be FILE.py:FUNCTION, not {address!r}.")
    file, _, function = address.rpartition(":")
    if not (path := _absolute(Path(file))).is_file():
        raise ValueError(f"there is no file {path}.")
    return f"{path}:{function}"


AbsolutePath = Annotated[Path, AfterValidator(_absolute)]


class Node(Section):
    """A deployed site's node config. A simulated node has none, since its messages say which site to play."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: Annotated[str, Field(min_length=1, max_length=100)] | None = None
    data: AbsolutePath | None = None
    state: AbsolutePath | None = None
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    threads: Count | None = None
    worker: AbsolutePath | None = None
    policy: AbsolutePath | None = None
    audit: AbsolutePath | None = None
    key: AbsolutePath | None = None
    peers: AbsolutePath | None = None
    backbone: Annotated[str, AfterValidator(_backbone)] | None = None

    @classmethod
    def read(cls, config: dict[str, Any]) -> Self:
        if config.keys() == {"partition-id", "num-partitions"}:
            return cls()
        node = cls.parse(config, "node-config.")
        if not (node.name and node.data and node.state):
            raise RefusalError("a SuperNode needs name, data and state in its --node-config.")
        return node

    def own_settings(self, asked: Settings, *, holdout: float) -> Settings:
        """Return the run's settings with this node's images, device and backbone."""
        data = {"source": "folders", "path": self.data, "holdout": holdout, "test_share": 0, "site_folders": False}
        training = {"device": self.device, "threads": self.threads or asked.training.threads}
        own = {
            "data": asked.data.model_copy(update=data),
            "model": self._own_model(asked.model),
            "training": asked.training.model_copy(update=training),
        }
        return asked.model_copy(update=own)

    def _own_model(self, asked: ModelSettings) -> ModelSettings:
        """Replace a backbone's file that a message names by the one that the site's operator named."""
        if not is_own_backbone(asked.name):
            return asked
        if not self.backbone:
            raise RefusalError(
                f"the run's backbone is code, {Path(asked.name).name}, which runs at a site only if its "
                "--node-config names a copy, as backbone='/FOLDER/FILE.py:FUNCTION', or `join --backbone` does."
            )
        return asked.model_copy(update={"name": self.backbone})
