"""SR-FDIL (Li et al., TPDS 2024) on the server: a shared discriminator, and sites chosen for their images."""

from typing import Literal

from pydantic import TypeAdapter

from can_flower.config import Count, Share
from can_flower.messages import PASS, Bundle, Payload
from can_flower.methods.sr_fdil import discriminator
from strategies.averaging import average
from strategies.continual import ContinualStrategy
from strategies.parts.ending import END
from strategies.replies import read_like
from strategies.sites import Exchange

SCORE: TypeAdapter[float] = TypeAdapter(Share)
LEAST_SCORE = 0.01
"""A site whose images all score nothing can still be chosen."""


class SrFdilStrategy(ContinualStrategy):
    class Options(ContinualStrategy.Options):
        gan_rounds: Count = 3
        sampling: Literal["importance", "uniform"] = "importance"

    options: Options

    def before_task(self) -> None:
        self.state.values["scores"] = {}
        if self.task.index and self.options.sampling == "importance" and self.settings.federation.participation < 1:
            exchange = Exchange("importance", lambda reply: SCORE.validate_python(reply.values["score"]))
            self.state.values["scores"] = self.ask_all(exchange, self._judge)

    def choose_sites(self) -> list[str]:
        """In proportion to the mean score of a site's images, old and new (survey, Eqs. 33 and 34)."""
        scores = self.state.values["scores"]
        return self.sample_sites({site: max(scores.get(site, 0.5), LEAST_SCORE) for site in self.sites.names})

    def after_task(self) -> None:
        like = discriminator().state_dict()
        self.state.bundles.setdefault("discriminator", Bundle.of(like))
        exchange = Exchange("gan", lambda reply: read_like(reply.bundles["discriminator"], like), required=True)
        for number in range(self.options.gan_rounds):
            request = self._judge | Payload({PASS: number})
            answers = self.sites.ask(exchange, dict.fromkeys(self.sites.names, request))
            self.state.bundles["discriminator"] = Bundle.of(average([*answers.values()], [1] * len(answers)))
        self.ask_all(END, self._judge)

    @property
    def _judge(self) -> Payload:
        return Payload(bundles={"discriminator": self.state.bundles["discriminator"]})
