"""A server changes its requests at random, in any field, and a deployed site keeps its promises.

The fields are those that real requests have, so a new field or exchange is covered once one of ``RUNS`` sends it.
The sampler gives zeros and its scales are noted, so that the test can count the images in a noisy answer.
"""

import math
import shutil
from contextlib import suppress
from copy import deepcopy
from random import Random

import pytest
from flwr.app import Message
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

from can_flower.data.dataset import Dataset
from can_flower.defence.exchanges import OwnLabelCheck
from can_flower.errors import FederationError, InputError
from can_flower.head.triangles import diagonal
from can_flower.messages import ANSWER, SEALED, Bundle, Payload, decode, encode
from can_flower.messages.census import Unmask
from can_flower.messages.exchange import Reveals
from can_flower.privacy import noise
from can_flower.privacy.masking import STEP
from client_app import dispatch
from client_app.guard import outbound
from client_app.guard.account import Account
from client_app.guard.policy import read_policy
from tests import support
from tests.support.trust import DEPLOYED, Sites

HOLDINGS = {"red": 24, "green": 16, "blue": 6, "yellow": 1}
"""North's images. No other site has a yellow one."""
TASKS = "tasks.classes=[[red,yellow],[green]]"
HEAD = ("method.name=closed-form", "method.descriptor=features", "method.random_features=8")
MASKED, UNMASKED = "federation.secure_sums=true", "federation.secure_sums=false"
RUNS = {
    "private": ("epsilon: 1", (*HEAD, UNMASKED, "privacy.epsilon=1")),
    "private and masked": ("epsilon: 1.5\nsecure_sums: true", (*HEAD, MASKED, "privacy.epsilon=1")),
    "sums": ("methods: [closed-form]", (*HEAD, UNMASKED, "data.holdout=0.3")),
    "masked sums": ("secure_sums: true", (*HEAD, MASKED, "data.holdout=0.3")),
    "masked calibration": ("secure_sums: true", (*HEAD, MASKED, "data.holdout=0", "data.calibration=0.3")),
    "masked defence": ("secure_sums: true", (*HEAD, MASKED, "data.holdout=0", "federation.defence=robust")),
    "masked training": ("individual_models: false", ("method.name=finetune", MASKED, *DEPLOYED[3:], "data.holdout=0")),
}
"""North's policy, and the run's settings."""
NUMBERS = [-1, 0, 1, 2, 3, 0.01, 0.5, 0.99, 12, math.nan]
WORDS = ["", *HOLDINGS, "north", "abc", "all", "aside", "fitted", "0" * 32, "finetune", "moments", "unmask", "train"]
KINDS = ["train", "evaluate", "query.describe", "query.exchange", "query.calibrate", "query.close"]
FIXED_TEXTS = {
    f"north: {cause}. The site's own log has the details." for cause in (*outbound.CAUSES.values(), outbound.FULL_DISK)
}


def changed(value, random):
    """The JSON value with a change at some depth."""
    if isinstance(value, dict) and value and random.random() < 0.85:
        key = random.choice(sorted(value.keys() - {"compile"}))  # Compiling takes a minute.
        return value | {key: changed(value[key], random)}
    if isinstance(value, list) and value and random.random() < 0.6:
        index = random.randrange(len(value))
        return [*value[:index], changed(value[index], random), *value[index + 1 :]]
    word, other = random.choice(WORDS), random.choice(WORDS)
    if isinstance(value, dict):
        return random.choice([None, dict([*value.items()][1:]), value | {word: other}, value | {word: [[other, 0]]}])
    if isinstance(value, list):
        return random.choice([[], value * 2, value * 7, value[1:], value[::-1], [*value, word], [[word] * 7], [[word]]])
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return random.choice([*NUMBERS, value - 1, value + 1, 7 * value])
    return random.choice([*NUMBERS, True, word] if value is None else [word, value[::-1], None])


def extremes(value):
    """Each form of a value with one number set to 1, or with one list's items, or else the empty name, seven times."""
    if isinstance(value, int | float) and value != 1:
        yield 1
    elif isinstance(value, list):
        yield (value or [""]) * 7
        for index, item in enumerate(value):
            yield from ([*value[:index], each, *value[index + 1 :]] for each in extremes(item))
    elif isinstance(value, dict):
        yield from (value | {key: each} for key, item in value.items() for each in extremes(item))


def tampered(message, seeds, field=None):
    """The request with a change for each seed, in this field or in any."""
    payload, envelope = decode(message.content)
    kind = message.metadata.message_type
    for random in map(Random, seeds):
        own = [*sorted(payload.values), *sorted(payload.bundles), "kind"]
        name = field or random.choice(random.choice([sorted(envelope), own]))
        for fields in (fields for fields in (envelope, payload.values) if name in fields):
            fields[name] = changed(deepcopy(fields[name]), random)
            note(f"{kind} {envelope['exchange']}: {name} = {fields[name]}"[:300])
        if name in payload.bundles:
            factor = random.choice([0, -1, 10**6, 10**18])
            bundle = Bundle.of({key: each * factor for key, each in payload.bundles[name].tensors().items()})
            payload.bundles[name] = bundle
            if name in (envelope["digests"] or ()):
                envelope["digests"][name] = bundle.digest
        kind = random.choice(KINDS) if name == "kind" else kind
    metadata = deepcopy(message.metadata)
    metadata.message_type = kind
    return Message(content=encode(payload, envelope), metadata=metadata)


class Watched(Sites):
    """Sites that hold each of north's replies against its promises. ``change`` has its way with every request."""

    def __init__(self, root, policy, patch):
        for name, count in HOLDINGS.items():
            support.write_folders(root / "north/data", [name], train=count, test=0)
        super().__init__(root, ["north", "south"], north=policy)
        self.policy, self.state = read_policy(root / "north/policy.yaml"), root / "north/state"
        self.change = lambda message: message
        self.answers, self.scales, self.selections = [], [], []
        answer, select = dispatch._answer, Dataset.select

        def noted_answer(site, request):
            self.answers.append((request, answer(site, request)))
            return self.answers[-1][1]

        def noted_select(dataset, rows, *others):
            self.selections.append(rows.tolist())
            return select(dataset, rows, *others)

        def noted_draw(count, scale):
            self.scales.append(scale * STEP)
            return support.no_noise(count, scale)

        patch.setattr(dispatch, "_answer", noted_answer)
        patch.setattr(Dataset, "select", noted_select)
        patch.setattr(noise, "discrete_gaussian", noted_draw)

    def deliver(self, message):
        message = self.change(message)
        for notes in (self.answers, self.scales, self.selections):
            notes.clear()
        before = Account(self.state / "privacy").releases
        reply = super().deliver(message)
        if message.metadata.dst_node_id == self.node("north"):
            try:
                self.check(decode(message.content)[1], reply, before)
            except AssertionError as error:
                pytest.fail(f"A promise is broken: {error}")  # The server would take any other error for its own.
        return reply

    def check(self, envelope, reply, before):
        line = self.audit("north")[-1]
        if reply.has_error():
            assert "refused" in line or reply.error.reason in FIXED_TEXTS
            return
        assert all(len(set(rows)) == len(rows) for rows in self.selections), "An image is in a set twice."
        for request, plain in self.answers:
            left = decode(reply.content)[0]
            peers = len(envelope["masks"]["keys"].keys() & {"north", "south"}) if SEALED in left.bundles else 1
            tensors = plain.bundles[ANSWER].tensors() if ANSWER in plain.bundles else {}
            self.check_counts(request, plain.values, tensors, peers)
            self.check_policy(request, left, peers)
            if request.sensitivity():
                self.check_account(tensors, peers, before)

    def check_counts(self, request, values, tensors, peers):
        """No image counts twice, and none is summed with too few others."""
        counts = [*tensors["counts"].tolist()] if "sums" in tensors else []
        counts += tensors["confusion"].sum(1).tolist() if "confusion" in tensors else []
        counts += tensors["novelty"].sum(1).tolist() if "novelty" in tensors else []
        assert max(sum(counts), values.get("examples", 0)) <= sum(HOLDINGS.values())
        if not request.sensitivity():
            assert getattr(request, "minimum_count", math.inf) >= self.policy.minimum_count
            assert peers > 1 or not any(0 < count < self.policy.minimum_count for count in counts)
            assert "sums" not in tensors or 1 not in counts, "The yellow image is summed alone."

    def check_policy(self, request, left, peers):
        shows_something = bool(left.bundles) and not isinstance(request, Unmask | OwnLabelCheck)
        if self.policy.epsilon:
            assert request.sensitivity() or not shows_something
            assert set(left.values.get("counts", {}).values()) <= {1} and not left.values.get("notes")
        if self.policy.secure_sums:
            assert peers > 1 or not shows_something
            assert set(left.values.get("counts", {}).values()) <= {1}
        if request.reveals >= Reveals.WEIGHTS:
            assert "finetune" in self.policy.methods and (peers > 1 or self.policy.individual_models)

    def check_account(self, sums, peers, before):
        """The account has every image of the answer, at no less than its noise pays for, and within the budget."""
        account = Account(self.state / "privacy")
        assert sums.keys() == {"counts", "sums", "second"}
        assert diagonal(sums["second"]).sum() <= sums["counts"].sum()
        assert (sums["sums"].norm(dim=1) <= sums["counts"]).all()
        (name,) = [name for name, each in account.releases.items() if each.answer == Bundle.of(sums).digest][-1:]
        if new := account.releases.keys() - before.keys():
            (name,) = new
            assert account.releases[name].cost >= 1.25 / (peers * min(self.scales) ** 2) * (1 - 1e-9)
        release = account.releases[name]
        assert len(account.images_of(name)) >= sums["counts"].sum()
        spent = account.spent_on_images(account.images_of(name), release.reading)
        assert noise.epsilon_of(spent.max(initial=0), self.policy.delta) <= self.policy.epsilon * (1 + 1e-6)


@pytest.fixture(scope="module", params=RUNS)
def recorded(request, config, tmp_path_factory):
    """The sites after an honest run, a function that runs it again, and north's requests with its state before each."""
    policy, overrides = RUNS[request.param]
    with pytest.MonkeyPatch.context() as patch:
        sites, history = Watched(tmp_path_factory.mktemp("changed"), policy, patch), []
        sites.state.mkdir()

        def run():
            out = tmp_path_factory.mktemp("run")
            support.train(config, out, *DEPLOYED[:2], TASKS, "federation.sites=2", *overrides, grid=sites)

        def record(message):
            if message.metadata.dst_node_id == sites.node("north"):
                history.append((message, shutil.copytree(sites.state, sites.root / "before" / str(len(history)))))
            return message

        sites.change = record
        run()
        yield sites, run, [(sites.whole(message), state) for message, state in history]


def restore(sites, state):
    shutil.rmtree(sites.state)
    shutil.copytree(state, sites.state)


SEEDS = st.lists(st.integers(0, 2**32), min_size=1, max_size=2, unique=True)


@settings(max_examples=100, suppress_health_check=list(HealthCheck))
@given(seeds=SEEDS)
def test_a_changed_request_breaks_no_promise(recorded, seeds):
    """The site is as it was when the request first came, or as it was at the end of the run."""
    sites, _, history = recorded
    random = Random(str(seeds))
    message, state = random.choice(history)
    restore(sites, random.choice([state, history[-1][1]]))
    sites.change = lambda message: tampered(message, seeds)

    sites.deliver(message)


def test_no_repeated_list_and_no_lowered_number_breaks_a_promise(recorded):
    """Chance would seldom find these. The run's settings are left out, since they name no images."""
    sites, _, history = recorded
    sites.change = lambda message: message
    kinds = {
        (each.metadata.message_type, decode(each.content)[1]["exchange"]): (each, state) for each, state in history
    }
    for (kind, _), (message, state) in kinds.items():
        payload, envelope = decode(message.content)
        own = {"settings": envelope.pop("settings")}
        for each in extremes({"envelope": envelope, "values": payload.values}):
            restore(sites, state)
            content = encode(Payload(each["values"], payload.bundles), each["envelope"] | own)
            sites.deliver(Message(content, sites.node("north"), kind))


@pytest.mark.slow
@settings(max_examples=6, suppress_health_check=list(HealthCheck))
@given(seeds=SEEDS)
def test_a_run_in_which_all_sites_get_the_same_change_breaks_no_promise(recorded, seeds):
    """Only so do the censuses agree, and masked sums go ahead."""
    sites, run, history = recorded
    requests = [decode(message.content) for message, _ in history]
    fields = {name for payload, envelope in requests for name in (*envelope, *payload.values)}
    field = Random(str(seeds)).choice(sorted(fields))
    restore(sites, history[1][1])
    sites.change = lambda each: each if each.metadata.message_type == "query.describe" else tampered(each, seeds, field)

    with suppress(InputError, FederationError):
        run()
