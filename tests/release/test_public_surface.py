"""`surface.txt` lists all that a program may rely on. A line may be added to it, but never changed or removed."""

import argparse
import dataclasses
import inspect
import json
import re
from pathlib import Path
from typing import get_args

import pytest
import tifffile

import affseg
from affseg.cli.main import build_parser, main
from affseg.settings.choices import FIELDS

from helpers import cells, nuclei

PINNED = set(Path(__file__).with_name("surface.txt").read_text(encoding="utf-8").splitlines())


def pinned(kind):
    return {line.removeprefix(f"{kind} ") for line in PINNED if line.startswith(f"{kind} ")}


def parameters_of(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else place
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}[{where}] {parameter.name}{default}"


def python_surface():
    for name in affseg.__all__:
        yield name
        if inspect.isfunction(function := getattr(affseg, name)):
            yield from parameters_of(name, function)
    for image in (affseg.open_image(cells().raw), affseg.open_labels(cells().labels)):
        yield from parameters_of("read", image.read)


def command_surface():
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for place, action in enumerate(parser._get_positional_actions()):
            yield f"{command} [{place}] {action.metavar}" + " required" * action.required
        for action in parser._get_optional_actions():
            flag = f"{command} {action.option_strings[-1]}"
            yield flag + {0: "", None: " VALUE", "+": " VALUE..."}[action.nargs] + " required" * action.required
            yield from (f"{flag} {choice}" for choice in action.choices or ())


def settings_surface():
    for key, field in FIELDS.items():
        yield key
        yield from (f"{key}={word}" for word in get_args(field.annotation) if isinstance(word, str))


def column_surface():
    for specimen in (cells(), nuclei()):
        yield from affseg.measure(specimen.labels, raw=specimen.raw).columns


SURFACES = {"python": python_surface, "command": command_surface, "setting": settings_surface, "column": column_surface}


@pytest.mark.parametrize("kind", SURFACES)
def test_the_surface_is_what_was_released(kind):
    now = set(SURFACES[kind]())
    assert pinned(kind) - now == set(), "This breaks programs that were written for an earlier release."
    assert now - pinned(kind) == set(), "If this is to be public for good, add it to surface.txt."


def test_what_the_functions_return_has_its_public_attributes(trained):
    raw, labels = cells().raw, cells().labels
    returned = {
        "image": [affseg.open_image(raw), affseg.open_labels(labels), affseg.predict(trained, raw)],
        "scores": [affseg.evaluate(labels, labels)],
    }
    returned["image"].append(affseg.segment(trained, raw))
    assert dataclasses.is_dataclass(returned["scores"][0])
    for line in pinned("attribute"):
        kind, name = line.split(".")
        assert all(hasattr(value, name) for value in returned[kind]), line


def test_the_commands_print_the_keys_that_were_released(tmp_path, capsys):
    raw, labels = str(tmp_path / "raw.tif"), str(tmp_path / "labels.tif")
    tifffile.imwrite(raw, cells().raw)
    tifffile.imwrite(labels, cells().labels)
    printed = set()
    for arguments in (["inspect", raw, "--labels", labels], ["evaluate", labels, labels]):
        assert main([*arguments, "--json"]) == 0
        printed |= {f"{arguments[0]} {key}" for key in json.loads(capsys.readouterr().out)}
    assert printed == pinned("json")


def test_napari_finds_the_contributions_under_their_names():
    manifest = (Path(__file__).parents[2] / "plugin.yaml").read_text(encoding="utf-8")
    assert set(re.findall(r"- id: (\S+)", manifest)) == pinned("napari")


def test_nothing_else_can_be_had_from_the_package():
    assert issubclass(affseg.InputError, ValueError)
    assert not hasattr(affseg, "as_image")
