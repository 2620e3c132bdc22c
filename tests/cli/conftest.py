from types import SimpleNamespace

import pytest

from affseg.cli.main import main

from helpers import TINY, cells, write_zarr


@pytest.fixture
def run(capsys):
    """Runs a command that should succeed, and returns what it printed."""

    def succeed(*arguments):
        status = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed

    return succeed


@pytest.fixture
def refusal(capsys):
    """Runs a command that should end with status 2 and one paragraph, and returns that."""

    def refuse(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        printed = capsys.readouterr()
        assert (status, printed.out, printed.err.count("\n")) == (2, "", 1), printed
        return printed.err

    return refuse


@pytest.fixture
def files(tmp_path):
    specimen, container = cells(), tmp_path / "cells.zarr"
    raw, labels = write_zarr(container / "raw", specimen.raw), write_zarr(container / "labels", specimen.labels)
    return SimpleNamespace(raw=raw, labels=labels, pair=("--raw", raw, "--labels", labels))


@pytest.fixture
def train(tmp_path):
    """The start of a command that trains a tiny network in `tmp_path / "project"`."""
    return ("train", tmp_path / "project", "--device=cpu", *(f"--set={key}={value}" for key, value in TINY.items()))
