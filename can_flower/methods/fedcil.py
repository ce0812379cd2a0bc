"""FedCIL's ACGAN, which both the sites and the server train. The run's model is its discriminator."""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from can_flower.config import Fixed, Positive, Section, Settings, Weight
from can_flower.data.images import Batch, normalisation
from can_flower.messages import Tensors
from can_flower.messages.exchange import Expected, Reveals, checked, like
from can_flower.messages.training import OwnUpdate
from can_flower.models.classifier import Classifier
from can_flower.replay.losses import kl_divergence
from can_flower.training.loop import descend
from can_flower.training.transfers import move

NOISE_LENGTH = 100
BETAS = (0.5, 0.999)


class GanOptions(Section):
    gan_width: Fixed[Annotated[int, Field(ge=8)]] = 384
    """Channels of the generator."""
    gan_batch_size: Annotated[int, Field(ge=2)] = 32
    """Images in each generated batch."""
    adam_lr: Positive = 2e-4
    """Adam's peak learning rate, in place of SGD."""
    fake_label_weight: Weight = 0
    """The weight with which the discriminator learns the labels of its generator's images. The authors' is 1."""
    energy_weight: Weight = 30
    """The weight of the energy score, which keeps the generator's images varied and of their class. The authors
    have none."""


class ConditionalGenerator(nn.Module):
    """Makes normalised images from labels and noise. ``by_class`` is the one-hot part of the first layer."""

    scale: Tensor
    offset: Tensor

    def __init__(self, settings: Settings, width: int, classes: int) -> None:
        super().__init__()
        self.image_size = settings.data.image_size
        self.project = nn.Linear(NOISE_LENGTH, width)
        self.by_class = nn.Parameter(torch.randn(classes, width) / 2)
        self.decode = nn.Sequential()
        for index in range(3):
            shape = (4, 2, 1) if index else (math.ceil(self.image_size / 8), 1, 0)
            self.decode.append(nn.ConvTranspose2d(width >> index, width >> index + 1, *shape, bias=False))
            self.decode.extend([nn.BatchNorm2d(width >> index + 1, track_running_stats=False), nn.ReLU()])
        self.decode.extend([nn.ConvTranspose2d(width >> 3, 3, 4, 2, 1, bias=False), nn.Tanh()])
        for name, value in zip(("scale", "offset"), normalisation(settings.data), strict=True):
            self.register_buffer(name, value.view(3, 1, 1), persistent=False)

    def forward(self, labels: Tensor) -> Tensor:
        noise = torch.randn(len(labels), NOISE_LENGTH, device=labels.device)
        images = self.decode((self.project(noise) + self.by_class[labels])[..., None, None])
        return 127.5 * (images[..., : self.image_size, : self.image_size] + 1) * self.scale + self.offset

    @torch.no_grad()
    def batch(self, labels: Tensor) -> Batch:
        """Generate an image for each label. BatchNorm needs two, so a lone label is doubled and one image kept."""
        return Batch(self(labels.repeat(2))[:1] if len(labels) == 1 else self(labels), labels)


class GanParts(nn.Module):
    """What an ACGAN has besides the classifier: the generator, and ``judge``, the real-or-fake output."""

    def __init__(self, settings: Settings, options: GanOptions, model: Classifier, classes: int) -> None:
        super().__init__()
        self.generator = ConditionalGenerator(settings, options.gan_width, classes)
        self.judge = nn.Linear(model.width, 1)


class FedcilRound(OwnUpdate):
    """A round's weights with the site's generator, the classes that it knows, and its last task's generator."""

    reveals = Reveals.IMAGE_LIKENESS
    may_be_late = False

    classes: int

    def check(self, answer: Tensors) -> Tensors:
        labels = Expected([range(self.classes + 1)], torch.int64, 0, self.classes - 1)
        layout = {"classes": labels._replace(shape=[range(1, self.classes + 1)]), "past_classes": labels}
        if answer["past_classes"].numel():
            with torch.device("meta"):
                generator = ConditionalGenerator(self.settings, self.settings.method["gan_width"], self.classes)
            layout |= like(generator.state_dict(prefix="past/"))
        return checked(answer, layout)


def draw_labels(classes: Sequence[int], count: int, device: torch.device) -> Tensor:
    """Draw labels uniformly from these classes."""
    return move(torch.tensor(classes)[torch.randint(len(classes), (count,))], device)


def consistency_loss(
    on_real: Tensor, global_alike: Tensor, global_any: Tensor, local_any: Tensor, labels: Tensor
) -> Tensor:
    """Return the sum of FedCIL's three consistency terms (survey, Eq. 14).

    The logits are, in order, of real images, of the global generator's images with the same labels, and of the global
    and the local generator's images with ``labels``, which are drawn from all classes.
    """
    alike = kl_divergence(global_alike, on_real[: len(global_alike)]).mean()
    return alike + kl_divergence(global_any, local_any).mean() + functional.cross_entropy(global_any, labels)


def energy_score(fake: Batch, genuine: Batch) -> Tensor:
    """Return E‖g − x‖ − ½·E‖g − h‖ over pairs of one class, in root mean squares of pixels.

    It is least when generated images g and h are distributed like genuine ones x (Gneiting and Raftery, JASA 2007,
    Eq. 22). Each class of ``fake`` must come twice in it, and once in ``genuine``.
    """
    rows = fake.images.flatten(1)
    to_genuine = fake.labels[:, None] == genuine.labels
    to_fake = (fake.labels[:, None] == fake.labels).fill_diagonal_(False)
    attraction = (torch.cdist(rows, genuine.images.flatten(1)) * to_genuine).sum(1) / to_genuine.sum(1)
    repulsion = (torch.cdist(rows, rows) * to_fake).sum(1) / to_fake.sum(1)
    return (attraction - repulsion / 2).mean() / math.sqrt(rows.shape[1])


class Acgan(NamedTuple):
    """An auxiliary-classifier GAN with its two optimisers."""

    model: Classifier
    parts: GanParts
    discriminator_optimiser: torch.optim.Optimizer
    generator_optimiser: torch.optim.Optimizer
    options: GanOptions

    def step(self, genuine: Sequence[Batch], guides: Sequence[Batch] = (), guide_weight: float = 0) -> Tensor:
        """Train the discriminator, in one pass over all images, and then the generator.

        ``genuine`` has the batches that count as real, with equal weights. The fakes take their labels from them, so
        that a class's frequency does not give them away. ``guides`` has the three generated batches of
        ``consistency_loss``, or none.
        """
        pairs = math.ceil(self.options.gan_batch_size / 2 / len(genuine))
        fake_labels = torch.cat([each.labels[:pairs] for each in genuine]).repeat(2)
        fake = self.parts.generator(fake_labels)
        batches = [*genuine, Batch(fake.detach(), fake_labels), *guides]
        images = torch.cat([each.images for each in batches])
        sizes = [len(each.labels) for each in batches]
        features = self.model.backbone(images).split(sizes)
        real = [self._loss(rows, batch.labels, real=1) for rows, batch in zip(features, genuine, strict=False)]
        unreal = self._loss(features[len(genuine)], fake_labels, real=0, label_weight=self.options.fake_label_weight)
        loss = torch.stack(real).mean() + unreal
        if guides:
            logits = [self.model.head(rows) for rows in (features[0], *features[-3:])]
            loss = loss + guide_weight * consistency_loss(*logits, guides[-1].labels)  # type: ignore[call-arg]
        descend(self.discriminator_optimiser, loss)
        self._train_generator(Batch(fake, fake_labels), Batch(*map(torch.cat, zip(*genuine, strict=True))))
        return loss.detach()

    def _train_generator(self, fake: Batch, genuine: Batch) -> None:
        """Take the generator's step. In evaluation mode, a batch of fakes does not enter BatchNorm's statistics."""
        was_training = self.model.training
        self.model.eval()
        loss = self._loss(self.model.backbone(fake.images), fake.labels, real=1)
        descend(self.generator_optimiser, loss + self.options.energy_weight * energy_score(fake, genuine))
        self.model.train(was_training)

    def _loss(self, features: Tensor, labels: Tensor, *, real: float, label_weight: float = 1) -> Tensor:
        """Return the real-or-fake loss against the target ``real``, plus the cross-entropy of the labels."""
        realness = self.parts.judge(features)
        adversarial = functional.binary_cross_entropy_with_logits(realness, torch.full_like(realness, real))
        return adversarial + label_weight * functional.cross_entropy(self.model.head(features), labels)
