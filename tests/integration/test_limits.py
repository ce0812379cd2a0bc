"""What would use up the machine's memory is refused first."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from can_flower.config import yaml_text
from can_flower.data import resources
from can_flower.errors import InputError
from can_flower.messages.envelope import SiteInfo
from can_flower.models.classifier import Classifier
from server_app.settings.reading import load_settings
from server_app.sweeps.file import read_sweep
from server_app.training import memory

GIB = 2**30
BOMB = "[&a0 [x, x], " + ", ".join(f"&a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(10)) + "]"
LONG_TEXT = f"[&a {'x' * 2000}, {', '.join(['*a'] * 1000)}]"


@pytest.mark.parametrize("value", [BOMB, LONG_TEXT, "&a [*a]"], ids=["nested", "long", "circular"])
def test_aliases_count_towards_the_size_of_settings(value, tmp_path):
    (tmp_path / "run.yaml").write_text(f"tasks: {{classes: {value}}}")
    (tmp_path / "sweep.yaml").write_text(f"methods: [can]\ngrid: {{tasks.classes: {value}}}")
    readers = {
        "run.yaml": lambda: load_settings(str(tmp_path / "run.yaml")),
        "sweep.yaml": lambda: read_sweep(str(tmp_path / "sweep.yaml"), {}),
        "tasks.classes": lambda: load_settings("demo", [f"tasks.classes={value}"]),
    }

    for origin, read in readers.items():
        with pytest.raises(InputError, match=f"{origin}, line .* aliases .* 1 MiB, the limit"):
            read()


def test_a_modest_alias_is_read():
    assert yaml_text.parse("{a: &same [1, 2], b: *same}", "text") == {"a": ["1", "2"], "b": ["1", "2"]}


@pytest.fixture
def require(config, monkeypatch):
    def require(limit, *overrides, **sizes):
        monkeypatch.setattr(memory, "memory_limit", lambda: limit)
        settings = load_settings(str(config), overrides, Path.cwd())
        model, state = Classifier(settings), torch.get_rng_state()
        memory.require_memory(settings, model, **sizes)
        assert torch.get_rng_state().equal(state)

    return require


def test_large_pictures_are_refused_by_the_batch_that_a_site_can_fill(require):
    # For each pixel, cnn keeps its 3 inputs, and two maps in each layer: 2 × (16 + 32/4 + 64/16 + 128/16) = 72.
    large, one_image = "data.image_size=1024", 75 * 4 * 1024**2

    require(16 * one_image, large, images=100)
    require(3 * one_image, large, images=3)
    require(8 * one_image, large, "training.precision=bfloat16", images=100)
    require(GIB, large, "model.frozen=true", images=100)
    require(GIB, large, "method.name=closed-form", images=100)
    with pytest.raises(InputError, match=r"16 images .* data.image_size=1024, needs at least 5.0 GB.* is 5.0 GB"):
        require(16 * one_image - 1, large, images=100)


def test_a_wide_gaussian_head_is_refused(require):
    wide, triangle = "method.random_features=8192", 4 * 8192 * 8193 // 2

    require(5 * triangle, "method.name=closed-form", wide, tasks=3)
    require(GIB, "method.head=gaussian", wide, tasks=1)
    require(1, wide)
    with pytest.raises(InputError, match=r"8,192 features needs at least 671 MB.* 537 MB.*method.random_features"):
        require(GIB // 2, "method.name=closed-form", wide)
    with pytest.raises(InputError, match=r"at least 3.8 GB"):  # Six squares of 537 MB, and four triangles.
        require(GIB, "method.head=gaussian", wide, tasks=2)
    with pytest.raises(InputError, match="524,288 features"):  # 512 maps of 32 × 32.
        require(100 * GIB, "method.head=gaussian", "model.name=acgan", "data.image_size=256")


def test_the_most_images_of_a_site_in_a_task():
    counts = [{"a": 5, "b": 4, "c": 1}, {"c": 7, "unused": 50}]
    sites = [SiteInfo(name=None, device="cpu", gpu=False, counts=each, notes=[]) for each in counts]

    assert memory.most_images(sites, [[("", "a"), ("", "b")], [("", "c")]]) == 9


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        (None, {}, 110),
        ("0::/job/step", {"job/memory.max": 40, "job/step/memory.max": "max", "job/step/memory.swap.max": 0}, 40),
        ("0::/", {"memory.max": 40}, 50),
        ("4:memory:/hosts/name\n1:cpu:/", {"memory/memory.limit_in_bytes": 30}, 40),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 30, "memory/memory.memsw.limit_in_bytes": 32}, 32),
    ],
)
def test_control_groups_lower_the_limit(groups, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(resources.psutil, "virtual_memory", lambda: SimpleNamespace(total=100))
    monkeypatch.setattr(resources.psutil, "swap_memory", lambda: SimpleNamespace(total=10))
    content = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (content | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")

    assert resources.memory_limit(tmp_path) == expected
