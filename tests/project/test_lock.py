"""The locked versions and the oldest ones follow settings.ini. `make lock` brings them up to date."""

from configparser import ConfigParser

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from places import ROOT


def declared(*keys):
    parser = ConfigParser()
    parser.read(ROOT / "settings.ini", encoding="utf-8")
    return [Requirement(text) for key in keys for text in parser["DEFAULT"][key].split()]


def pins(name, python="3.11.7"):
    lines = (ROOT / "requirements" / name).read_text().splitlines()
    found = [Requirement(line) for line in lines if not line.startswith("#")]
    assert not any(pin.url for pin in found)
    here = [pin for pin in found if not pin.marker or pin.marker.evaluate({"python_full_version": python})]
    return {canonicalize_name(pin.name): Version(str(pin.specifier).removeprefix("==")) for pin in here}


@pytest.mark.parametrize("python", ["3.10.13", "3.11.7", "3.12.12", "3.14.0"])
def test_the_lock_has_every_requirement(python):
    locked = pins("lock.txt", python)
    for wanted in declared("requirements", "dev_requirements", "benchmark_requirements", "distributed_requirements"):
        assert locked[canonicalize_name(wanted.name)] in wanted.specifier


@pytest.mark.parametrize("overlay", ["kaggle.txt", "fastai1.txt", "oldest.txt"])
def test_installing_upgrades_nothing_in_a_tested_set(overlay):
    installed = pins(overlay)
    for wanted in declared("requirements"):
        assert wanted.name not in installed or installed[wanted.name] in wanted.specifier
