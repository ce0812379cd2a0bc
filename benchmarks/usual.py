"""CAN written the usual way, as the yardstick for speed and as a check on the fast path.

A DataLoader with per-image transforms, float32 in the default layout, a copy of the model for each
client, the teacher run on every step, and clients in turn. It shares only the networks with the product.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from can_flower.config import Settings
from can_flower.models.classifier import Classifier
from can_flower.models.generator import Generator, GeneratorSettings

Weights = dict[str, Tensor]


class Pictures(Dataset[tuple[Tensor, int]]):
    def __init__(self, pixels: np.ndarray, labels: np.ndarray, settings: Settings, *, real: bool) -> None:
        self.pixels, self.labels, augmentation = pixels, labels, settings.data.augmentation
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(settings.data.image_size, augmentation.padding),
                transforms.RandomHorizontalFlip(0.5 * augmentation.flip),
                *([transforms.ColorJitter(brightness=augmentation.brightness)] if real else []),
                transforms.ToTensor(),
                transforms.Normalize(settings.data.mean, settings.data.std),
            ]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), int(self.labels[index])


def loader(pictures: Pictures, settings: Settings, device: torch.device, *, drop_last: bool = False) -> Any:
    """With worker processes on a GPU. On a CPU they would only take the cores that train."""
    workers = 4 if device.type == "cuda" else 0
    size = min(settings.training.batch_size, len(pictures))
    return DataLoader(pictures, size, shuffle=True, num_workers=workers, drop_last=drop_last)


def forever(batches: Any) -> Iterator[tuple[Tensor, Tensor]]:
    while True:
        yield from batches


def train_client(
    server: Classifier, teacher: Classifier, data: Pictures, buffer: Pictures, settings: Settings, steps: int = 0
) -> Classifier:
    """A round of Eq. 9 on a copy of the model, or with ``steps`` the profiling of Eq. 6."""
    model, training, device = copy.deepcopy(server).train(), settings.training, server.head.bias.device
    optimiser = torch.optim.SGD(model.parameters(), training.lr, training.momentum, weight_decay=training.weight_decay)
    old, total = len(teacher.head.bias), len(model.head.bias)
    kappa, delta = math.log2(total / 2 + 1), math.sqrt(old / total)
    real = loader(data, settings, device)
    batches, replay = forever(real), forever(loader(buffer, settings, device, drop_last=True))
    losses = []
    for _ in range(steps or training.epochs * len(real)):
        images, labels = (each.to(device) for each in next(batches))
        replayed = next(replay)[0][: len(images)].to(device)
        with torch.no_grad():
            targets = functional.softmax(teacher(replayed) / 2, dim=1)
        logits = model(torch.cat([images, replayed]))
        new = functional.cross_entropy(logits[: len(images), old:], labels - old)
        student = functional.log_softmax(logits[len(images) :, :old] / 2, dim=1)
        previous = 4 * functional.kl_div(student, targets, reduction="batchmean")
        loss = 0.2 * (1 + 1 / kappa) / delta * new + 0.4 * kappa * delta * previous
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimiser.step()
        losses.append(loss.item())
    return model


def average(models: Sequence[Weights]) -> Weights:
    mean = copy.deepcopy(models[0])
    for name in mean:
        for model in models[1:]:
            mean[name] += model[name]
        mean[name] = torch.div(mean[name], len(models))
    return mean


@torch.no_grad()
def accuracy(model: Classifier, pictures: Pictures, settings: Settings) -> float:
    device, correct = model.eval().head.bias.device, 0
    for images, labels in loader(pictures, settings, device):
        correct += (model(images.to(device)).argmax(1).cpu() == labels).sum().item()
    return correct / len(pictures)


class PlainGenerator(Generator):
    def decoded(self, maps: Tensor) -> Tensor:
        return self.decode(maps)


class Synthesis:
    """Eqs. 3 to 5 with the BatchNorm prior. Class c has the expert ``c % len(experts)``."""

    def __init__(self, server: Classifier, experts: Sequence[Classifier], settings: Settings) -> None:
        self.settings, self.device = settings, server.head.bias.device
        self.server, self.experts = copy.deepcopy(server).eval(), [each.eval() for each in experts]
        self.reference: Classifier | None = None
        self.distances: list[Tensor] = []
        for layer in self.server.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.register_forward_pre_hook(self.observe)

    def observe(self, layer: Any, inputs: tuple[Tensor]) -> None:
        mean, variance = inputs[0].mean((0, 2, 3)), inputs[0].var((0, 2, 3), correction=0)
        self.distances.append((layer.running_mean - mean).norm() + (layer.running_var - variance).norm())

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        self.distances.clear()
        logits, method = self.server(images), self.settings.method
        navigation = gap = torch.zeros((), device=self.device)
        for index, expert in enumerate(self.experts):
            rows = labels % len(self.experts) == index
            navigation = navigation + functional.cross_entropy(expert(images[rows]), labels[rows], reduction="sum")
        if self.reference:
            reference = self.reference(images)
            divergence = functional.kl_div(logits.log_softmax(1), reference.softmax(1), reduction="none").sum(1)
            gap = -((reference.argmax(1) == labels) * divergence).mean()
        mixed = (1 - method["gap_weight"]) * navigation / len(labels) + method["gap_weight"] * gap
        return mixed + method["bn_weight"] * sum(self.distances)

    def run(self) -> Tensor:
        settings, schedule, classes = self.settings, self.settings.method["synthesis"], len(self.server.head.bias)
        generator = PlainGenerator(settings.data.image_size, GeneratorSettings.pick(schedule)).to(self.device)
        crop = transforms.RandomCrop(settings.data.image_size, settings.data.augmentation.padding)
        augment = transforms.Compose([crop, transforms.RandomHorizontalFlip()])
        class_codes, pool = torch.randn(classes, 256, device=self.device), []
        labels = torch.arange(schedule["batch_size"], device=self.device) % classes
        for index in range(schedule["warmup_rounds"] + schedule["rounds"]):
            codes = (class_codes[labels] + torch.randn(len(labels), 256, device=self.device)).requires_grad_()
            optimiser = torch.optim.Adam([*generator.parameters(), codes], schedule["lr"], betas=(0.5, 0.999))
            losses = []
            for _ in range(schedule["steps"]):
                images = generator(codes)
                loss = self.loss(augment(images), labels)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                losses.append(loss.item())
            if index >= schedule["warmup_rounds"]:
                pool.append(images.detach())
                if len(pool) < schedule["rounds"]:
                    self.train_reference(torch.cat(pool), labels.repeat(len(pool)))
        return torch.cat(pool)

    def train_reference(self, images: Tensor, labels: Tensor) -> None:
        if not self.reference:
            self.reference = Classifier(self.settings).to(self.device)
            self.reference.head.grow(len(self.server.head.bias))
        training, data = self.settings.training, self.settings.data
        pixels = (images.cpu().permute(0, 2, 3, 1) * torch.tensor(data.std) + torch.tensor(data.mean)).clamp(0, 1)
        draws = torch.randint(
            len(labels), (self.settings.method["synthesis"]["reference_steps"] * training.batch_size,)
        )
        pool = Pictures((255 * pixels[draws]).byte().numpy(), labels.cpu()[draws].numpy(), self.settings, real=False)
        optimiser = torch.optim.SGD(self.reference.train().parameters(), training.lr, training.momentum)
        for batch, targets in loader(pool, self.settings, self.device):
            optimiser.zero_grad()
            functional.cross_entropy(self.reference(batch.to(self.device)), targets.to(self.device)).backward()
            optimiser.step()
        self.reference.eval()


def learn_task(
    server: Classifier, teacher: Classifier, clients: Sequence[Pictures], buffer: Pictures, settings: Settings
) -> None:
    """Profiling, rounds, expertise and synthesis."""
    for data in clients:
        profiled = train_client(server, teacher, data, buffer, settings, settings.method["profile_steps"])
        accuracy(profiled, buffer, settings)
    for _ in range(settings.training.rounds):
        models = [train_client(server, teacher, data, buffer, settings) for data in clients]
        server.load_state_dict(average([model.state_dict() for model in models]))
    for model, data in zip(models, clients, strict=True):
        accuracy(model, data, settings)
        accuracy(model, buffer, settings)
    Synthesis(server, models, settings).run()
