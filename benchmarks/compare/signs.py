"""Signs that a run has used a feature. Without them, two commits that both ignored it would count as the same."""

from benchmarks.compare.outcome import Outcome
from benchmarks.compare.scenario import Signs

MASKED: Signs = {
    "results.json says that sums were secure": lambda outcome: outcome.last.results["privacy"]["secure_sums"],
    "three sites used masks": lambda outcome: sum(each.startswith("masks/used") for each in outcome.events) >= 3,
}
LOST: Signs = {"a reply was lost": lambda outcome: outcome.events["lost"]}
NOISY: Signs = {
    "noise was drawn": lambda outcome: outcome.noise_bytes,
    "three sites were charged": lambda outcome: len(outcome.last.accounts) >= 3,
}
NAMED: Signs = {"site-1 alone was named": lambda outcome: list(outcome.last.results["suspects"]) == ["site-1"]}
DEFENDED: Signs = {"the defence acted on site-1": lambda outcome: "site-1" in outcome.last.results["defended"]}
UNDEFENDED: Signs = {"the defence did not act": lambda outcome: not outcome.last.results["defended"]}
LATE: Signs = {"a late reply counted": lambda outcome: any(line.get("late") for line in outcome.last.rounds)}
TOO_LATE: Signs = {
    "the first reply of site-1 to count was to a later round than the first": lambda outcome: (
        next(line["round"] - line["late"]["site-1"] for line in outcome.last.rounds if "site-1" in line["sites"]) > 1
    )
}
CLOCKED: Signs = {"simulated time passed": lambda outcome: outcome.last.results.get("simulated_time")}
CALIBRATED: Signs = {"the model has a temperature": lambda outcome: outcome.last.results["temperature"]}
HELD_OUT: Signs = {"sites scored": lambda outcome: outcome.last.results["evaluated_on"] == "held-out"}
PATCHES: Signs = {
    "the model has patch filters": lambda outcome: any("filters" in each for each in outcome.last.tensors())
}
FOLDERS: Signs = {"the site north recorded its images": lambda outcome: outcome.events["learnt north"]}
DOMAINS: Signs = {"every task has a domain": lambda outcome: all(outcome.last.results["domains"])}
ALONE: Signs = {
    "every site was scored alone": lambda outcome: (
        {site["alone"] is None for site in outcome.last.results["sites"].values()} == {False}
    )
}
HELPED: Signs = {
    "another process trained a site, which needs two cores and 2 GiB": lambda outcome: (
        outcome.events["trained"] < sum(len(line["sites"]) for line in outcome.last.rounds)
    )
}
EXTENDED: Signs = {
    "the run gained a task": lambda outcome: len(outcome.last.results["tasks"]) > len(outcome.steps[0].results["tasks"])
}


def sites_per_round(*counts: int) -> Signs:
    def holds(outcome: Outcome) -> bool:
        return {len(line["sites"]) for line in outcome.last.rounds} == set(counts)

    return {f"rounds had {' or '.join(map(str, counts))} sites": holds}


def images_summed(count: int) -> Signs:
    def holds(outcome: Outcome) -> bool:
        return bool(outcome.last.tensors()["checkpoint's gaussians counts"].sum() == count)

    return {f"the head has {count} images": holds}


def edited(*changes: str) -> Signs:
    def holds(outcome: Outcome) -> bool:
        return [each["change"] for each in outcome.last.results.get("mends", [])] == list(changes)

    return {f"the edits were {', '.join(changes)}": holds}


def undone(*, step: int) -> Signs:
    def holds(outcome: Outcome) -> bool:
        before, changed, after = (run.results for run in outcome.steps[step - 3 : step])
        return before == after != changed

    return {f"step {step} took back the one before": holds}
