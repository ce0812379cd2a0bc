"""What the page's view Site shows: accuracy here, what waits, the privacy budget and the audit log."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from can_flower.hosting import kit as files
from can_flower.hosting.kit import Kit
from can_flower.privacy.noise import epsilon_of
from can_flower.storage.edition import Edition
from can_flower.storage.ledger import UNKNOWN, State, entries_of
from client_app.guard.account import Account
from client_app.guard.policy import read_policy
from client_app.site.instructing import Records
from client_app.web import audit
from client_app.web.desk import Desk
from client_app.web.views import Assessed, assessed_in, erased_hashes


def overview(desk: Desk, kit: Kit | None) -> dict[str, Any]:
    """Return the site's figures, from the pictures that are assessed so far."""
    shelves, assessments = desk.visit("test")
    edition, hashes = assessments.served.edition, assessments.features.hashes
    records = desk.records()
    learnt, held_out = _ledger(records, edition)
    erased = erased_hashes(records)
    train = [entry for entry in assessed_in(shelves, assessments, "train") if hashes[entry[0].key] not in erased]
    unlearnt = [entry for entry in train if hashes[entry[0].key] not in learnt]
    choices = {
        "test": assessed_in(shelves, assessments, "test"),
        "held-out": [entry for entry in unlearnt if hashes[entry[0].key] in held_out],
        "unlearnt" if learnt else "all": unlearnt,
    }
    source = next((name for name, pictures in choices.items() if pictures), None)
    labels = [(learnt.get(hashes[picture.key]), picture.label) for picture, _ in train]
    # Among the pictures that a simulation has not learnt are those that it has drawn for testing.
    counts_new = learnt and (desk.deployed or choices["test"] or not edition.data.test_share)
    waiting = {
        "new": len(unlearnt) - len(choices["held-out"]) if counts_new else None,
        "corrected": sum(then not in (None, "", now) for then, now in labels) if learnt else None,
        "erased": len(erased & learnt.keys()),
        "unlabelled": len(shelves.pictures["inbox"]),
    }
    return {
        "accuracy": source and {"source": source, "classes": _by_class(choices[source])},
        "waiting": waiting,
        "budget": kit and _budget(kit),
        "audit": kit and audit.in_words(kit.path / files.AUDIT),
    }


def _ledger(records: Records | None, edition: Edition) -> tuple[dict[int, str], set[int]]:
    """Return the class under which the model has each picture, or "" if that is not known, and the held-out ones."""
    kept = records.ledgers.get(edition.run, []) if records else []
    entries = entries_of(ledger for ledger in kept if ledger.revision in edition.ledgers)
    learnt = entries[entries["state"] == State.LEARNT]
    names = dict(enumerate(edition.labels)) | {UNKNOWN: ""}
    pairs = zip(learnt["picture"].tolist(), learnt["label"].tolist(), strict=True)
    held_out = entries["picture"][entries["state"] == State.HELD_OUT]
    return {picture: names.get(label, "") for picture, label in pairs}, set(held_out.tolist())


def _by_class(assessed: Assessed) -> list[Mapping[str, Any]]:
    """Count each class's pictures and right answers, the worst class first."""
    pictures = Counter(picture.label or "" for picture, _ in assessed)
    right = Counter(each.top[0][0] for picture, each in assessed if each.top[0][0] == picture.label)
    worst_first = sorted(pictures, key=lambda name: (right[name] / pictures[name], name))
    return [{"class": name, "pictures": pictures[name], "right": right[name]} for name in worst_first]


def _budget(kit: Kit) -> dict[str, float | None]:
    """Return the most ε that any picture has cost, and what the policy allows."""
    policy = read_policy(kit.path / files.POLICY)
    cost = Account(kit.state_folder() / "privacy").most_spent_on_an_image()
    return {"spent": epsilon_of(cost, policy.delta) if cost else 0, "allowed": policy.epsilon, "delta": policy.delta}
