import shutil
from unittest import mock

import numpy as np
import pytest
from faults.user import OUTPUTS, SHAPE, User

from helpers import cells, write_zarr


@pytest.fixture(scope="session")
def _lab(trained, tmp_path_factory):
    lab = tmp_path_factory.mktemp("lab")
    write_zarr(lab / "raw.zarr", cells(1, SHAPE).raw)
    shutil.copytree(trained, lab / "project", ignore=shutil.ignore_patterns("tensorboard"))
    with mock.patch("affseg.store.recent.remember"), User(lab) as user:
        user.session.settings.choose(user.session.settings.choices | {"validation.share": 0})
        assert user.annotate() is None
        user.stroke()
        assert user.segment() is None
        np.save(lab / "objects.npy", user.objects.result.objects.read())
        assert user.correct(1) is None
        assert [user.save(name) for name in OUTPUTS] == [None, None]
    return lab


@pytest.fixture
def lab(_lab, tmp_path):
    """A trained project with one stroke, and a result from which one object is deleted, which is saved."""
    return shutil.copytree(_lab, tmp_path / "lab")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("affseg.store.atomic._PAUSE_SECONDS", 0.001)
    monkeypatch.setattr("affseg.store.locking._PAUSE_SECONDS", 0.001)
    monkeypatch.setattr("affseg.session.autosave._FLUSH_SECONDS", 0.01)
