"""public.json has the signatures, config keys and group choices of 0.1.0, which keep working."""

import inspect
import json
import pkgutil

import pytest

from tests.formats.released import FOLDER
from tests.helpers import ROOT, composed

PUBLIC = json.loads((FOLDER / "public.json").read_bytes())


@pytest.mark.parametrize("name", PUBLIC["signatures"])
def test_a_function_keeps_its_arguments_and_gains_only_optional_ones(name):
    then = inspect.signature(eval(f"lambda {PUBLIC['signatures'][name][1:-1]}: None")).parameters
    now = inspect.signature(pkgutil.resolve_name(f"drafthead.{name}")).parameters
    kept = [each.replace(annotation=each.empty) for key, each in now.items() if key in then]
    assert kept == list(then.values())
    assert all(each.default is not each.empty for key, each in now.items() if key not in then)
    positional = [key for key, each in then.items() if each.kind == each.POSITIONAL_OR_KEYWORD]
    assert list(now)[: len(positional)] == positional


@pytest.mark.parametrize("name", PUBLIC["keys"])
def test_a_command_keeps_its_keys(name):
    config = composed(name)
    for key in PUBLIC["keys"][name].split():
        *groups, last = key.split(".")
        found = config
        for group in groups:
            found = found[group]
        assert last in found, key


def test_a_group_keeps_its_choices():
    choices = {f"{path.parent.name}={path.stem}" for path in ROOT.glob("configs/*/*.yaml")}
    assert set(PUBLIC["choices"].split()) <= choices
