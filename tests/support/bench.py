"""A learner of any method on its own, with a model and a few images."""

from dataclasses import replace

import torch

from can_flower.data.tasks import Task
from can_flower.messages import Payload
from can_flower.methods.table import find_method
from can_flower.models.classifier import Classifier
from can_flower.training.compute import Compute
from client_app.learners.base import Job
from server_app.settings.reading import build
from tests import support

FIRST, SECOND = [["a", "b"]], [["a", "b"], ["c", "d"]]


def settings_of(method, **options):
    small = {"model.name": "cnn", "data.image_size": 8, "training.epochs": 1, "training.batch_size": 8}
    own = {key if "." in key else f"method.{key}": value for key, value in options.items()}
    return build([small | {"method.name": method} | own])


def model_of(settings, classes, seed=0):
    torch.manual_seed(seed)
    model = Classifier(settings)
    model.head.grow(classes)
    return model


def images_of(labels, seed=0):
    colours = list(support.COLOURS)
    pixels = [support.pictures(colours[label], 1, seed + row)[0].tolist() for row, label in enumerate(labels)]
    return support.image_set(torch.tensor(pixels, dtype=torch.uint8), labels)


def strategy_of(settings, model, compute=support.CPU):
    """In its first task, with no sites."""
    strategy = find_method(settings.method["name"]).strategy_class(settings, model, compute)
    strategy.task = Task(FIRST)
    return strategy


def ask(learner, request):
    """The learner's answer, as the server reads it."""
    learner.job = replace(learner.job, request=learner.job.request | request.request())
    return request.read(request.reply(learner.answer(request)))


def learner_of(method, history=SECOND, *, bundles=None, values=None, state=None, data=None, round=1, **options):
    """It has four images of each of the task's classes, and in a later task a teacher."""
    settings, task = settings_of(method, **options), Task(history)
    teacher = {"teacher": model_of(settings, task.old_count, seed=1).pack()} if task.old_count else {}
    request = Payload(values or {}, teacher | (bundles or {}))
    data = images_of(task.classes * 4) if data is None else data
    model, random = model_of(settings, len(task.names)), torch.Generator().manual_seed(0)
    job = Job("site", settings, task, round, request, model, data, dict(state or {}), support.CPU, random)
    return find_method(method).learner_class(job)


def placed(learner, settings):
    """The same job under these settings, on the device that they name."""
    job, compute = learner.job, Compute.choose(settings.training).activate()
    data, model = support.image_set(job.data.pixels, job.data.labels, compute), compute.place(job.model)
    random = torch.Generator(compute.device).manual_seed(0)
    return type(learner)(replace(job, settings=settings, compute=compute, data=data, model=model, random=random))
