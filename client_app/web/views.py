"""What the page's views Label and Review show."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from can_flower.console import printable, some_of
from can_flower.evaluation.drift import sample_step
from client_app.site.instructing import Records
from client_app.web import ranking
from client_app.web.assessments import Assessment, Assessments, Picture
from client_app.web.desk import Desk, Place, Shelves

EXAMPLES = 3

Assessed = list[tuple[Picture, Assessment]]


def state(desk: Desk) -> dict[str, Any]:
    """Return what every view needs, and the page asks for again and again."""
    shelves, assessments = desk.visit()
    served, last = assessments.served, shelves.decisions[-1] if shelves.decisions else None
    own = {each.label for each in shelves.pictures["train"].values() if each.label}
    places = {place: _progress(each.values(), assessments) for place, each in shelves.pictures.items()}
    return {
        "model": {"revision": served.revision, "date": served.edition.time, "classes": served.predictor.classes},
        "classes": sorted(own.union(served.predictor.classes), key=str.casefold),
        "has": {"data": bool(desk.data), "inbox": bool(desk.inbox)},
        "places": places,
        "notes": list(map(printable, shelves.notes)),
        "last": last and {"number": last.number, "kind": last.kind, "pictures": len(last.places)},
    }


def inbox(desk: Desk, count: int, *, only_unknown: bool = False) -> dict[str, Any]:
    """Return the pictures to label next, in groups, of those that are assessed so far."""
    shelves, assessments = desk.visit("inbox")
    if not (assessed := assessed_in(shelves, assessments, "inbox")):
        return {"groups": [], "unknown": 0, "drift": None}
    pictures = [picture for picture, _ in assessed]
    calibration = assessments.served.predictor.model.calibration
    novelty, leads = torch.tensor([(each.novelty, each.lead) for _, each in assessed]).T
    is_unknown = novelty > (calibration.threshold if calibration else torch.inf)
    embeddings = assessments.embeddings(pictures)
    if only_unknown:
        groups = ranking.unknown_groups(embeddings, novelty, is_unknown, count)
    else:
        waiting = shelves.decided("label", since=assessments.served.edition.time)
        labelled = [each for each in shelves.pictures["train"].values() if each.path in waiting]
        known = assessments.embeddings([each for each in labelled if each.key in assessments.features.rows])
        groups = ranking.most_useful(embeddings, leads, novelty, is_unknown, known, count)
    return {
        "groups": [[_card(*assessed[row]) | {"unknown": bool(is_unknown[row])} for row in rows] for rows in groups],
        "unknown": int(is_unknown.sum()),
        "drift": assessments.drift(pictures[:: sample_step(len(pictures))]),
    }


def review(desk: Desk, count: int) -> dict[str, Any]:
    """Return the site's pictures whose labels the model doubts most, and that nobody has looked at here."""
    shelves, assessments = desk.visit("train")
    erased, hashes = erased_hashes(desk.records()), assessments.features.hashes
    assessed = dict(assessed_in(shelves, assessments, "train"))
    doubts = {picture: each.doubt for picture, each in assessed.items() if each.doubt is not None}
    doubts = {picture: doubt for picture, doubt in doubts.items() if hashes[picture.key] not in erased}
    examples: dict[str | None, list[Picture]] = {}
    for picture in (picture for picture, doubt in doubts.items() if doubt < 0):
        examples.setdefault(picture.label, []).append(picture)
    seen = shelves.decided("correct", "keep", "erase")
    unseen = sorted((picture for picture in doubts if picture.path not in seen), key=lambda picture: -doubts[picture])
    cases = []
    for picture in unseen[:count]:
        sides = [
            {"class": name, "examples": _nearest(picture, examples.get(name, []), assessments)}
            for name in (picture.label, assessed[picture].rival)
        ]
        cases.append(_card(picture, assessed[picture]) | {"sides": sides, "disagrees": doubts[picture] > 0})
    return {"cases": cases, "disagreements": sum(doubts[picture] > 0 for picture in unseen), "unseen": len(unseen)}


def assessed_in(shelves: Shelves, assessments: Assessments, place: Place) -> Assessed:
    """Return the pictures of a place that are assessed so far."""
    return [(picture, each) for picture in shelves.pictures[place].values() if (each := assessments.of(picture))]


def erased_hashes(records: Records | None) -> set[int]:
    """Return the hashes of the pixels of the pictures that are marked for erasure, or erased."""
    erased = records.instructions.erased() if records else []
    return {picture for each in erased for picture in each.pictures.values()}


def _progress(pictures: Collection[Picture], assessments: Assessments) -> dict[str, Any]:
    faults = [fault for each in pictures if (fault := assessments.features.faults.get(each.key))]
    pending = sum(map(assessments.is_pending, pictures))
    return {"total": len(pictures), "pending": pending, "unreadable": len(faults), "faults": printable(some_of(faults))}


def _card(picture: Picture, assessment: Assessment) -> dict[str, Any]:
    top = [{"class": name, "probability": probability} for name, probability in assessment.top]
    return {"id": picture.id, "file": printable(picture.path.name), "top": top}


def _nearest(picture: Picture, others: Sequence[Picture], assessments: Assessments) -> list[str]:
    """Return the ids of those of the other pictures that are most like this one."""
    others = [each for each in others if each is not picture]
    likeness = assessments.embeddings(others) @ assessments.embeddings([picture])[0]
    return [others[row].id for row in likeness.argsort(descending=True)[:EXAMPLES].tolist()]
