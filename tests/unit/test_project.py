"""The project's own files agree with each other."""

import re
import tomllib
from itertools import chain

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
PROJECT = PYPROJECT["project"]


def test_the_changelog_and_the_citation_have_the_projects_version():
    newest, *_ = re.findall(r"^## (\d\S*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text("utf-8"))

    assert newest == citation["version"] == PROJECT["version"]


def test_the_lock_pins_every_dependency_within_its_range():
    lines = [line for line in (ROOT / "requirements.lock").read_text("utf-8").splitlines() if not line.startswith("#")]
    pins = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}

    for needed in map(Requirement, chain(PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())):
        pinned = pins.get(canonicalize_name(needed.name))
        assert pinned and pinned in needed.specifier, f"{needed} is locked at {pinned}. Run scripts/lock."


@pytest.mark.parametrize("package", PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"])
def test_every_shipped_package_is_marked_as_typed(package):
    assert (ROOT / package / "py.typed").exists()
