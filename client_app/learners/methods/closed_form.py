"""A site that trains nothing. With patches for a backbone, it helps to fit the filters."""

import torch

from can_flower.messages import Payload
from can_flower.models.patches import Patches
from can_flower.protocol.patches import AboutLayer, PatchClusters, PatchSpread, UsableImages
from client_app.learners.base import Learner
from client_app.learners.parts.moments import usable
from client_app.learners.parts.patch_sums import cluster_sums, spread_sums


class ClosedFormLearner(Learner):
    def answer_usable_images(self) -> Payload:
        asked = UsableImages.of(self.job.request)
        return asked.answer({"count": torch.tensor(len(usable(self.data, asked.minimum_count)))})

    def answer_patch_spread(self) -> Payload:
        asked = PatchSpread.of(self.job.request)
        return asked.answer(spread_sums(usable(self.data, asked.minimum_count), self._network(asked), asked))

    def answer_patch_clusters(self) -> Payload:
        asked = PatchClusters.of(self.job.request)
        return asked.answer(cluster_sums(usable(self.data, asked.minimum_count), self._network(asked), asked))

    def _network(self, asked: AboutLayer) -> Patches:
        network = Patches(asked.network, self.settings.data.image_size)
        network.load_state_dict(asked.fitted.tensors(), strict=False)
        return network.work_on(self.job.compute)
