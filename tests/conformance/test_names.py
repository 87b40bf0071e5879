"""Apex's public names and signatures, as listed in api.json. Ours may add optional parameters."""

import ast
import importlib
import inspect
import json
import sys
from pathlib import Path

import pytest

API = json.loads(Path(__file__).with_name("api.json").read_text())


def resolve(name):
    if API.get(name, {}).get("kind") == "module" or "." not in name:
        return importlib.import_module(name)
    owner, _, attribute = name.rpartition(".")
    parent = resolve(owner)
    return getattr(sys.modules.get(owner, parent), attribute)  # an object may hide its own module


def has_default(parameter, text):
    try:
        return parameter.default == ast.literal_eval(text)
    except ValueError:
        return parameter.default is not parameter.empty


@pytest.mark.parametrize("name", API)
def test_name_and_signature(name):
    entry, found = API[name], resolve(name)
    if "alias_of" in entry:
        assert found is resolve(entry["alias_of"])
    wanted = [
        (p, default) for p, default, kind in entry["params"] if kind == "positional_or_keyword"
    ]
    if wanted and (inspect.isclass(found) or inspect.isroutine(found)):
        have = [p for p in inspect.signature(found).parameters.values() if p.name != "self"]
        assert [p.name for p in have[: len(wanted)]] == [p for p, _ in wanted]
        for parameter, (_, default) in zip(have, wanted, strict=False):
            assert default is None or has_default(parameter, default), parameter
