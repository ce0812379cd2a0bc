"""A scenario for each feature, and for features that meet. Each is as small as can still show a difference."""

from benchmarks.compare import signs
from benchmarks.compare.child import Loss
from benchmarks.compare.methods import short_method
from benchmarks.compare.scenario import Scenario, Signs

RUN = "run report.html=false training.rounds=2 training.epochs=1 training.precision=float32 federation.sites=4"
TASKS = "tasks.classes=[[0,1],[2,3],[4,5]]"
FINETUNE = f"{RUN} method.name=finetune"
EWC = f"{RUN} method.name=ewc"
CAN_PLUS = f"{RUN} {short_method('can-plus')} method.descriptor=features method.profile_steps=2"
CLOSED_FORM = f"{RUN} method.name=closed-form method.descriptor=features"

MASKS = "federation.secure_sums=true"
NOISE = "privacy.epsilon=8"
DEFENCE = "federation.defence=robust"
CALIBRATION = "data.calibration=0.2"
SLOW_SITE = "federation.slow_sites=1 federation.slowdown=2 federation.quorum=0.75 training.rounds=4"
FOLDERS = "data.path={sites} data.site_folders=true"
LATER_FOLDERS = "data.path={sites_later}"
DOMAINS = "data.path={domains} data.domains=true federation.sites=3 method.minimum_count=2"
PATCHES = "model.name=patches-small tasks.classes=[[0,1],[2,3]]"
EVEN_SITES = "federation.dirichlet=null tasks.classes=[[0,1,2],[3,4,5]]"

IMAGES_IN_FOLDERS = 6 * (12 + 13 + 14 + 15)
IMAGES_IN_LATER_FOLDERS = 8 * (20 + 21 + 22 + 23)


def scenario(name: str, steps: str | list[str], *shown: Signs, loss: Loss | None = None) -> Scenario:
    merged = {statement: holds for each in shown for statement, holds in each.items()}
    return Scenario(name, [steps] if isinstance(steps, str) else steps, merged, loss)


SITE_2_IN_TASK_2 = Loss("site-2", task=2)
MASKED = [
    scenario("masks-finetune", f"{FINETUNE} {TASKS} {MASKS}", signs.MASKED),
    scenario(
        "masks-can-plus",
        f"{CAN_PLUS} {TASKS} {MASKS} method.experts=false {CALIBRATION}",
        signs.MASKED,
        signs.CALIBRATED,
    ),
    scenario("masks-closed-form", f"{CLOSED_FORM} {TASKS} {MASKS} {CALIBRATION}", signs.MASKED, signs.CALIBRATED),
    scenario("masks-fot", f"{RUN} {short_method('fot')} {TASKS} {MASKS} federation.weighting=uniform", signs.MASKED),
    scenario(
        "masks-held-out", f"{FINETUNE} {TASKS} {MASKS} data.holdout=0.2 model.frozen=true", signs.MASKED, signs.HELD_OUT
    ),
    scenario(
        "masks-lost-ewc",
        f"{EWC} {TASKS} {MASKS}",
        signs.MASKED,
        signs.sites_per_round(3, 4),
        loss=SITE_2_IN_TASK_2,
    ),
    scenario(
        "masks-lost-finetune",
        f"{FINETUNE} {TASKS} {MASKS}",
        signs.MASKED,
        signs.sites_per_round(3, 4),
        loss=SITE_2_IN_TASK_2,
    ),
    scenario(
        "masks-lost-closed-form", f"{CLOSED_FORM} {TASKS} {MASKS}", signs.MASKED, signs.LOST, loss=SITE_2_IN_TASK_2
    ),
]

PRIVATE = [
    scenario("noise", f"{CLOSED_FORM} {TASKS} {NOISE}", signs.NOISY),
    scenario("noise-masks", f"{CLOSED_FORM} {TASKS} {NOISE} {MASKS}", signs.NOISY, signs.MASKED),
    scenario(
        "noise-masks-lost",
        f"{CLOSED_FORM} {TASKS} {NOISE} {MASKS}",
        signs.NOISY,
        signs.MASKED,
        signs.LOST,
        loss=SITE_2_IN_TASK_2,
    ),
    scenario(
        "noise-defence",
        f"{CLOSED_FORM} {TASKS} {NOISE} {DEFENCE} bad_sites.kind=scaled bad_sites.factor=1e6",
        signs.NOISY,
        signs.DEFENDED,
    ),
    scenario(
        "noise-late-sums",
        f"{CLOSED_FORM} {TASKS} {NOISE} {FOLDERS}",
        signs.NOISY,
        signs.LOST,
        loss=Loss("west", task=1),
    ),
    scenario(
        "noise-extend",
        [f"{CLOSED_FORM} {TASKS} {NOISE}", "extend tasks.classes=[[6,7],[0,8]]"],
        signs.NOISY,
        signs.EXTENDED,
    ),
]

BAD_KINDS = {kind: f"bad_sites.kind={kind}" for kind in ("shuffled", "swapped", "flipped", "scaled", "inflated")}
BAD_KINDS["shifted"] = "bad_sites.kind=shifted bad_sites.factor=100"  # The default shift is too small to be seen.
BAD_SITES = [
    *(
        scenario(f"defence-{kind}-{name}", f"{method} {EVEN_SITES} {DEFENCE} {bad}", signs.DEFENDED)
        for name, method in {"finetune": FINETUNE, "closed-form": CLOSED_FORM}.items()
        for kind, bad in BAD_KINDS.items()
    ),
    scenario(
        "defence-scaled-can-plus",
        f"{CAN_PLUS} {TASKS} federation.dirichlet=null {DEFENCE} bad_sites.kind=scaled",
        signs.DEFENDED,
    ),
    scenario(
        "defence-shares",
        f"{CLOSED_FORM} {EVEN_SITES} {DEFENCE} bad_sites.kind=swapped method.keep_shares=true {CALIBRATION}",
        signs.DEFENDED,
    ),
    scenario("named-finetune", f"{FINETUNE} {EVEN_SITES} bad_sites.kind=flipped", signs.NAMED, signs.UNDEFENDED),
    scenario("named-closed-form", f"{CLOSED_FORM} {EVEN_SITES} bad_sites.kind=swapped", signs.NAMED, signs.UNDEFENDED),
    scenario("absent-finetune", f"{FINETUNE} {EVEN_SITES} {DEFENCE} bad_sites.kind=absent", signs.sites_per_round(3)),
]

LATE = [
    scenario("slow-site", f"{FINETUNE} {EVEN_SITES} {SLOW_SITE}", signs.CLOCKED, signs.sites_per_round(4)),
    scenario("late-finetune", f"{FINETUNE} {EVEN_SITES} {SLOW_SITE} federation.staleness=2", signs.CLOCKED, signs.LATE),
    scenario("late-can-plus", f"{CAN_PLUS} {EVEN_SITES} {SLOW_SITE} federation.staleness=2", signs.LATE),
    scenario(
        "late-defence",
        f"{FINETUNE} {EVEN_SITES} {SLOW_SITE} federation.staleness=2 {DEFENCE} bad_sites.kind=inflated",
        signs.LATE,
        signs.DEFENDED,
    ),
    scenario(
        "late-too-late",
        f"{EWC} {EVEN_SITES} {SLOW_SITE} federation.staleness=1 federation.slowdown=3 training.rounds=5",
        signs.TOO_LATE,
    ),
    scenario(
        "late-sums",
        f"{CLOSED_FORM} {TASKS} {FOLDERS}",
        signs.LOST,
        signs.images_summed(IMAGES_IN_FOLDERS),
        loss=Loss("west", task=1),
    ),
    scenario(
        "late-sums-shares",
        f"{CLOSED_FORM} {TASKS} {FOLDERS} method.keep_shares=true method.minimum_count=2 {CALIBRATION}",
        signs.LOST,
        signs.images_summed(IMAGES_IN_FOLDERS),
        loss=Loss("west", task=1),
    ),
    scenario(
        "late-sums-extend",
        [f"{CLOSED_FORM} {TASKS} {FOLDERS}", "extend"],
        signs.LOST,
        signs.images_summed(IMAGES_IN_FOLDERS),
        loss=Loss("west", task=3),
    ),
]

HEADS = [
    scenario("calibration-finetune", f"{FINETUNE} {TASKS} {CALIBRATION}", signs.CALIBRATED),
    scenario(
        "calibration-closed-form",
        f"{CLOSED_FORM} {TASKS} data.calibration=null method.cosine=true method.random_features=64",
        signs.CALIBRATED,
    ),
    scenario(
        "held-out-fedweit",
        f"{RUN} method.name=fedweit {EVEN_SITES} data.holdout=0.2 data.calibration=null",
        signs.HELD_OUT,
    ),
    scenario("patches", f"{CLOSED_FORM} {FOLDERS} {PATCHES}", signs.PATCHES),
    scenario("patches-masks", f"{CLOSED_FORM} {FOLDERS} {PATCHES} {MASKS}", signs.PATCHES, signs.MASKED),
    scenario(
        "patches-beside",
        f"{FINETUNE} {FOLDERS} tasks.classes=[[0,1],[2,3]] method.head=gaussian method.patches=true",
        signs.PATCHES,
    ),
]

SITES = [
    scenario("site-folders", f"{CAN_PLUS} {TASKS} {FOLDERS}", signs.FOLDERS),
    scenario("domains-can-plus", f"{CAN_PLUS} {DOMAINS}", signs.DOMAINS),
    scenario("domains-closed-form", f"{CLOSED_FORM} {DOMAINS}", signs.DOMAINS),
    scenario(
        "participation",
        f"{CAN_PLUS} {EVEN_SITES} federation.participation=0.5 federation.transport=float16",
        signs.sites_per_round(2),
    ),
    scenario(
        "participation-masks",
        f"{FINETUNE} {EVEN_SITES} federation.participation=0.75 {MASKS}",
        signs.sites_per_round(3),
        signs.MASKED,
    ),
    scenario("alone-finetune", f"{FINETUNE} {EVEN_SITES} federation.sites=2 report.alone=true", signs.ALONE),
    scenario("alone-closed-form", f"{CLOSED_FORM} {TASKS} {FOLDERS} report.alone=true", signs.ALONE),
    scenario("helper-processes", f"{EWC} {EVEN_SITES} training.threads=null", signs.HELPED),
]

EDITS = [
    scenario(
        "extend-can-plus",
        [f"{CAN_PLUS} tasks.classes=[[0,1]] {CALIBRATION}", "extend tasks.classes=[[2,3],[4,5]]", "undo"],
        signs.undone(step=3),
    ),
    scenario(
        "extend-site-folders",
        [f"{CLOSED_FORM} {TASKS} {FOLDERS}", f"extend {LATER_FOLDERS} tasks.count=2"],
        signs.EXTENDED,
        signs.images_summed(IMAGES_IN_LATER_FOLDERS),
    ),
    scenario(
        "extend-site-folders-ewc",
        [f"{EWC} tasks.count=1 {FOLDERS}", f"extend {LATER_FOLDERS} tasks.count=2"],
        signs.EXTENDED,
        signs.FOLDERS,
    ),
    scenario(
        "classes-closed-form",
        [
            f"{CLOSED_FORM} {TASKS}",
            "classes merge 0 2",
            "classes rename 1 one",
            "classes drop 3",
            "undo",
            "classes drop 4",
            "extend tasks.classes=[[6,7],[8,9]]",
        ],
        signs.undone(step=5),
        signs.edited("merge", "rename", "drop"),
        signs.EXTENDED,
    ),
    scenario(
        "classes-can-plus",
        [
            f"{CAN_PLUS} tasks.classes=[[0,1],[2,3]]",
            "classes merge 0 2",
            "classes drop 3",
            "extend tasks.classes=[[4,5]]",
        ],
        signs.edited("merge", "drop"),
        signs.EXTENDED,
    ),
    scenario(
        "withdraw",
        [f"{CLOSED_FORM} {TASKS} {FOLDERS} method.keep_shares=true", "withdraw north"],
        signs.edited("withdraw"),
        signs.images_summed(IMAGES_IN_FOLDERS - 6 * 13),
    ),
]

FEATURES = [*MASKED, *PRIVATE, *BAD_SITES, *LATE, *HEADS, *SITES, *EDITS]
