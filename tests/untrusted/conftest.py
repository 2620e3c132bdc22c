import shutil

import pytest
from untrusted.mutations import unpack_example


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    """A project with one of everything, its image and its exported models. Tests change only copies of it."""
    return unpack_example(tmp_path_factory.mktemp("received").resolve())


@pytest.fixture
def project(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path.resolve() / "received") / "project"


@pytest.fixture
def model(pristine, tmp_path):
    return shutil.copyfile(pristine / "cells.safetensors", tmp_path / "model.safetensors")
