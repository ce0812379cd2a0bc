"""A reply, as its masked share of a secure sum."""

import torch

from can_flower.messages import ANSWER, REPORT, Bundle, Payload
from can_flower.privacy.masking import add_masks, to_fixed_point
from client_app.guard import masks
from client_app.site.context import Site


def masked(site: Site, kind: str, payload: Payload) -> Payload:
    """In a round, the weights count by ``federation.weighting``, and the image count and loss are summed too."""
    envelope, terms = site.envelope, site.envelope.masks
    assert terms
    sites, parts = len(terms.keys), {}
    by_images = kind == "train" and site.settings.federation.weighting == "images"
    for name, bundle in payload.bundles.items():
        weight = payload.values["examples"] if by_images and name != ANSWER else 1
        parts[name] = to_fixed_point(bundle.tensors(), sites, weight)
    if kind == "train":
        report = {"examples": torch.tensor(1), "loss": torch.tensor(payload.values["loss"], dtype=torch.float64)}
        parts[REPORT] = to_fixed_point(report, sites, payload.values["examples"])
    total = [envelope.run, envelope.stage, site.task.index, kind, envelope.round, envelope.exchange, envelope.repeat]
    context = masks.claim_context(site.secrets, [*total, terms.part], terms.attempt, terms.keys, site.policy)
    tensors = [part[name] for _, part in sorted(parts.items()) for name in sorted(part)]
    keys = {name: bytes.fromhex(key) for name, key in terms.keys.items()}
    add_masks(tensors, site.name, masks.own_key(site.secrets), keys, context)
    return Payload(bundles={name: Bundle.of(part) for name, part in parts.items()})
