"""SR-FDIL (Li et al., TPDS 2024) on the server: a shared discriminator, and sites chosen for their images."""

from typing import Literal

from can_flower.config import Count
from can_flower.messages import Bundle, Payload
from can_flower.messages.training import End
from can_flower.methods.sr_fdil import Gan, Importance, discriminator
from strategies.continual import ContinualStrategy

LEAST_SCORE = 0.01
"""The floor of a site's score, so that every site can be chosen."""


class SrFdilStrategy(ContinualStrategy):
    class Options(ContinualStrategy.Options):
        gan_rounds: Count = 3
        """Rounds that train the GAN, at each task's end."""
        sampling: Literal["importance", "uniform"] = "importance"
        """Under partial participation, ``importance`` chooses sites by their mean score, and ``uniform`` at random."""

    def before_task(self) -> None:
        self.state.values["scores"] = {}
        if self.task.index and self.options.sampling == "importance" and self.settings.federation.participation < 1:
            answers = self.sites.each(Importance(), self._with_discriminator())
            self.state.values["scores"] = {site: answer["score"].item() for site, answer in answers.items()}

    def choose_sites(self) -> list[str]:
        """Sample sites in proportion to the mean score of their images, old and new (survey, Eqs. 33 and 34)."""
        scores = self.state.values["scores"]
        return self.sample_sites({site: max(scores.get(site, 0.5), LEAST_SCORE) for site in self.sites.names})

    def after_task(self) -> None:
        """Train the shared discriminator, and then let each site choose the images that it keeps."""
        bundles = self.state.bundles
        bundles.setdefault("discriminator", Bundle.of(discriminator().state_dict()))
        for number in range(self.options.gan_rounds):
            request = Gan(discriminator=bundles["discriminator"])
            bundles["discriminator"] = Bundle.of(self.sites.total(request, self.sites.names, repeat=number))
        self.sites.each(End(), self._with_discriminator())

    def _with_discriminator(self) -> dict[str, Payload]:
        request = Payload(bundles={"discriminator": self.state.bundles["discriminator"]})
        return dict.fromkeys(self.sites.roster.holders, request)
