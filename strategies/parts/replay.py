"""The server's half of synthetic replay, for methods that differ only in how they make the images."""

from can_flower import seeds
from can_flower.config import Count
from can_flower.console import warn
from can_flower.data.images import ImageSet
from can_flower.messages import Payload
from can_flower.replay.pool import Pool
from strategies.continual import ContinualStrategy


class ReplayStrategy(ContinualStrategy):
    """After each task it keeps the model as the teacher, and a pool. Sites get the teacher and a buffer."""

    class Options(ContinualStrategy.Options):
        buffer_size: Count = 1250

    options: Options
    _opened: Pool | None = None

    def synthesise(self, seed: int) -> ImageSet:
        """Labelled images of every class so far, the best first."""
        raise NotImplementedError

    def budgets(self, site: str) -> list[int]:
        """How many images of each old task a site replays."""
        return self.pool.budgets()

    @property
    def pool(self) -> Pool:
        bundle, owners = self.state.bundles["pool"], self.state.values.get("owners")
        if self._opened is None or self._opened.bundle is not bundle:
            self._opened = Pool(bundle, self.task.old_tasks, self.options.buffer_size, self.compute, owners)
        return self._opened

    def before_task(self) -> None:
        if self.options.buffer_size < self.task.old_count:
            warn(f"A buffer of {self.options.buffer_size} images cannot show all {self.task.old_count} old classes.")

    def payload(self, site: str) -> Payload:
        if not self.task.old_count:
            return Payload()
        return Payload(
            bundles={"teacher": self.state.bundles["teacher"], "buffer": self.pool.buffer(self.budgets(site))}
        )

    def after_task(self) -> None:
        pool = self.synthesise(seeds.derive_seed(self.settings.seed, self.task.index, "synthesis"))
        if self.task.index and any(self.task.domain_history):
            pool, self.state.values["owners"] = self.pool.renewed(pool, self.task)
        self.state.bundles |= {"teacher": self.model.pack(self.settings.federation.transport), "pool": pool.pack()}
        self._opened = None
