"""Handing an exchange to the method's learner, with the site's images, model and stored state."""

from functools import partial
from typing import Any

import torch

from can_flower.messages import MODEL, Bundle, Tensors
from can_flower.messages.exchange import Exchange
from can_flower.methods.table import method_of
from can_flower.models.classifier import Classifier
from can_flower.training import seeds
from can_flower.training.transfers import move_all
from client_app.learners.base import Job, Learner
from client_app.site import process_cache
from client_app.site.context import Site


def by_learner(site: Site, request: Exchange) -> Any:
    """Return the learner's answer. It starts from the state that the server last accepted, and leaves a new one."""
    envelope, settings = site.envelope, site.settings
    repeat = () if envelope.repeat is None else (envelope.repeat,)
    purpose: tuple[int | str, ...] = (site.task.index, envelope.round, site.name, request.label(), *repeat)
    job = Job(
        site=site.name,
        settings=settings,
        task=site.task,
        round=envelope.round,
        request=site.request,
        model=_model(site, site.request.bundles[MODEL]) if MODEL in site.request.bundles else None,
        data=site.training_images,
        state=_accepted_state(site),
        compute=site.compute,
        random=seeds.generator(site.compute.device, settings.seed, *purpose),
    )
    learner: Learner = method_of(settings).learner_class(job)
    torch.manual_seed(seeds.derive_seed(settings.seed, *purpose, "layers"))
    answer = learner.answer(request)
    site.receipt.state = site.states.put(Bundle.of(learner.state)) if learner.state else None
    site.states.keep_only([site.receipt.state, envelope.state, envelope.checkpointed_state])
    return answer


def _model(site: Site, weights: Bundle) -> Classifier:
    """Return the process's model with these weights. Sites that share a process and a GPU send those there once."""
    model = process_cache.keep("model", (site.envelope.session, site.compute), partial(_build_model, site))
    device = site.compute.device
    if device.type == "cpu":
        return model.load(weights.tensors())
    return model.load(process_cache.keep("weights", (device, weights), lambda: move_all(weights.tensors(), device)))


def _build_model(site: Site) -> Classifier:
    model = site.compute.place(Classifier(site.settings))
    if site.settings.training.compile:  # The head grows, so it stays outside, and one compilation lasts.
        model.backbone.compile(dynamic=True)
    return model


def _accepted_state(site: Site) -> Tensors:
    if not site.envelope.state:
        return {}
    state = site.states.get(site.envelope.state)
    if state is None:
        site.receipt.note = "its stored state is lost, so it goes on without"
    return state.tensors() if state else {}
