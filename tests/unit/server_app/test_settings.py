import re
from pathlib import Path

import pytest

from can_flower.config import Section, Settings
from can_flower.errors import InputError
from can_flower.methods.table import METHODS
from server_app.settings import reading
from server_app.settings.reading import PRESETS, as_layer, build, load_settings
from tests.support import ROOT

CLEAN = "seed: 3\ntraining:\n  lr: 0.001\ntasks:\n  classes: [[café, b]]\n"


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        (tmp_path / "my.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings(str(tmp_path / "my.yaml"), overrides, Path("/work-folder"))

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", "'0.001'  # quoted"),
        CLEAN.replace("3", "03"),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace("training:\n  lr", "training.lr"),
        f"---\n{CLEAN.rstrip()}",
    ],
)
def test_a_file_means_the_same_however_it_was_saved(load, content):
    settings = load(content)

    assert (settings.seed, settings.training.lr, settings.tasks.classes) == (3, 0.001, [["caf\u00e9", "b"]])


def test_yaml_does_not_guess_at_names_or_numbers(load):
    settings = load("seed: 010\ntasks: {classes: [[no, on, 007, 1.10, 2024-01-01, 'null']]}")

    assert settings.seed == 10
    assert settings.tasks.classes == [["no", "on", "007", "1.10", "2024-01-01", "null"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("training: {round: 3}", "'training.round'. The nearest is 'training.rounds'"),
        ("rounds: 3", "'rounds'. The nearest is 'training.rounds'"),
        ("method: {bufer_size: 3}", "'method.bufer_size'. The nearest is 'method.buffer_size'"),
        ("method: {name: lfw}", "no method 'lfw'"),
        ("method: {name: lwf, buffer_size: 3}", "'method.buffer_size'"),
        ("seed: 1\nseed: 2", "line 2: the key 'seed' is given twice"),
        ("training: {lr: 1}\ntraining.lr: 2", "training.lr is given twice"),
        ("training:\n  lr: 0,01", "training.lr"),
        ("training: {lr: 1,5}", "5 has no value"),
        ("training: {lr: .nan}", "training.lr"),
        ("training: {lr: inf}", "training.lr"),
        ("training: {rounds: true}", "training.rounds"),
        ("training: {rounds: 1.000}", "training.rounds"),
        ("training: 3", "training"),
        ("seed:\u00a03\ntraining: {lr: 1}", "non-breaking space"),
        ("training:\n\trounds: 3", "line 2"),
        ("training:\n\u00a0\u00a0rounds: 3", "training has no value"),
        ("federation:\n  dirichlet:\n", "line 2: dirichlet has no value"),
        ("seed: 1\n---\nseed: 2", "line 2"),
        ("tasks: {count: 2, classes: [[a]]}", "not both"),
        ("tasks: {classes: [a, b]}", "tasks.classes.0"),
        ("base: my.yaml", "circle"),
        ("by_method: {lfw: {seed: 1}}", "by_method names 'lfw'"),
        ("by_method: {lwf: 1}", "a group of settings for each method"),
        ("by_model: {resnet19: {seed: 1}}", "by_model: name must be cnn"),
        ("if_private: 1", "if_private must have a group of settings"),
        ("tasks: {domains: [a]}", "needs data.domains=true"),
        ("data: {domains: true}", "domains come from folders"),
        ("data: {domains: true, source: folders}\ntasks: {count: 2}", "give tasks.domains"),
        ("", "key: value"),
        (CLEAN.encode("cp1252"), "UTF-8"),
        pytest.param("#" * 2**20 + "\n", "1 MiB", id="large"),
        pytest.param("a: " + "[" * 5000, "nested too deeply", id="deep"),
    ],
)
def test_a_mistake_is_named(load, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(content)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [(["seed"], "key=value"), (["seed=1", "seed=2"], "twice"), (["seed="], "no value"), (["seed.x=1"], "seed")],
)
def test_a_mistaken_override_is_named(overrides, message):
    with pytest.raises(InputError, match=message):
        load_settings("demo", overrides)


def test_a_relative_path_starts_where_it_was_written(load, tmp_path):
    assert load("data: {path: a.npz}").data.path == tmp_path / "a.npz"
    assert load("data: {path: a.npz}", "data.path=b #1").data.path == Path("/work-folder/b #1")
    assert load("data: {path: ~/a.npz}").data.path == Path.home() / "a.npz"
    with pytest.raises(InputError, match="absolute"):
        load_settings("demo", ["data.path=b"])


def test_a_path_without_a_source_chooses_one(tmp_path):
    def source(*overrides):
        return load_settings("cifar100-5", overrides, tmp_path).data.source

    (tmp_path / "torch/cifar-100-python").mkdir(parents=True)

    assert [source("data.path=a.NPZ"), source("data.path=a"), source("data.path=torch")] == [
        "npz",
        "folders",
        "cifar100",
    ]
    assert source("data.path=a", "data.source=cifar10") == source("data.source=cifar10") == "cifar10"
    assert source("data.source=digits") == "digits"


def test_listing_classes_replaces_a_presets_count():
    assert load_settings("demo", ["tasks.classes=[[0,1],[2]]"]).tasks.classes == [["0", "1"], ["2"]]


FITTED = ["patches", "cifar100-patches"]
TRAINABLE = [preset for preset in PRESETS if preset not in FITTED]


@pytest.mark.parametrize("preset", FITTED)
def test_a_preset_of_patch_filters_refuses_a_method_that_trains(preset):
    with pytest.raises(InputError, match=r"never trained\. Set method\.name=closed-form"):
        load_settings(preset, ["method.name=finetune"])


@pytest.mark.parametrize("preset", TRAINABLE)
def test_a_name_alone_switches_any_other_preset_to_any_method(preset):
    for method in METHODS.keys() - ({"glfc"} if load_settings(preset).data.domains else set()):
        settings = load_settings(preset, [f"method.name={method}"])

        assert settings.method["name"] == method
        assert build([as_layer(settings)]) == settings


@pytest.mark.parametrize("preset", TRAINABLE)
def test_joint_has_as_many_rounds_as_a_presets_whole_sequence(preset):
    sequence, joint = (load_settings(preset, [f"method.name={name}"]) for name in ("finetune", "joint"))

    assert joint.training.rounds == sequence.training.rounds * (sequence.tasks.count or len(sequence.tasks.domains))


def test_settings_by_method_count_for_that_method_alone_and_yield_to_later_ones(load):
    text = "training: {epochs: 3}\nby_method:\n  lwf: {training: {epochs: 5}, method.temperature: 7}"

    assert load(text).training.epochs == 3
    assert load(text, "method.name=lwf").training.epochs == 5
    assert load(text, "method.name=lwf", "training.epochs=4").training.epochs == 4
    assert load(text, "method.name=lwf").method["temperature"] == 7


@pytest.mark.parametrize(
    ("preset", "override", "expected"),
    [
        ("dinov2", "seed=1", ("layers", "auto", 168, 168)),
        ("dinov2", "model.name=timm/resnet50.a1_in1k", ("features", 0.05, 224, None)),
        ("dinov2", "privacy.epsilon=8", ("features", 0.05, 168, 168)),
        ("dinov2", "privacy.epsilon=8 method.descriptor=layers", ("layers", 0.05, 168, 168)),
        ("accurate", "privacy.epsilon=null", ("layers", "auto", 224, None)),
        ("accurate", "privacy.epsilon=8", ("features", 0.05, 224, None)),
    ],
)
def test_a_presets_descriptor_and_size_suit_the_network_and_the_noise(preset, override, expected):
    settings = load_settings(preset, override.split())

    head = settings.method["descriptor"], settings.method["shrinkage"]
    assert (*head, settings.data.image_size, settings.model.input_size) == expected


@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        ("glfc", "data.domains=true", "cannot learn domains"),
        *((name, "model.frozen=true", "model.frozen") for name in ("af-fcl", "fedweit", "fot")),
        *((name, "method.head=gaussian", "method.head") for name in ("fedweit", "pfeddil")),
        ("cfed", "data.public=/images/test", "must be apart"),
    ],
)
def test_a_scenario_that_a_method_cannot_serve_is_refused_when_the_settings_are_read(method, change, message):
    with pytest.raises(InputError, match=message):
        load_settings("folders", ["data.path=/images", f"method.name={method}", change])


def test_the_papers_presets_have_none_of_our_additions():
    for preset in ("cifar100-5", "cifar100-10"):
        settings = load_settings(preset)
        assert not settings.training.logit_adjustment
        assert not any(settings.method[key] for key in ("feature_weight", "head_weight", "real_distillation"))


def test_every_setting_is_documented():
    def leaves(section: type[Section], prefix=""):
        keys = section.dotted_keys(prefix)
        return {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}

    keys = leaves(Settings).union(*(leaves(method.options, "method.") for method in METHODS.values()))
    _, tables = (ROOT / "docs/reference/settings.md").read_text().split("## Keys")
    documented = set(re.findall(r"^\| `([\w.]+)`", tables, re.MULTILINE))

    assert documented == keys - {"method", "method.name"}


def test_a_path_that_is_not_text_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"data\.path: a name in .* is not UTF-8"):
        load_settings("folders", ["data.path=caf\udce9"], tmp_path)


@pytest.mark.parametrize(
    ("method", "fixed", "free"),
    [
        ("can", ["method.name", "method.head", "data.bits", "model.published.size"], ["method.synthesis.width"]),
        ("closed-form", ["method.descriptor", "method.keep_shares"], ["method.shrinkage", "model.frozen"]),
        ("mfcl", ["method.synthesis.width", "method.synthesis.doublings"], ["method.synthesis.steps"]),
    ],
)
def test_a_setting_on_which_stored_state_depends_is_marked_as_fixed(method, fixed, free):
    settings = reading.build([{"method.name": method}])

    assert [key for key in fixed + free if reading.is_fixed(key, settings)] == fixed
