import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from helpers import TINY, cells

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# A developer's own download of SAM would otherwise be found, and used.
os.environ["HF_HUB_CACHE"] = str(Path(tempfile.gettempdir()) / "affseg-tests-hub")


def pytest_collection_finish():
    # Each window collects garbage, and would walk the millions of objects of torch and napari to do so.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    """Keeps new projects, and the list of recent ones, out of the real user's folders."""
    folder = tmp_path / "user data"
    monkeypatch.setattr("affseg.store.recent.data_directory", lambda: folder)
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of a project that has learned `cells()` well. Tests that change it work on a copy."""
    import affseg

    folder, specimen = tmp_path_factory.mktemp("trained") / "project", cells()
    affseg.train(folder, specimen.raw, specimen.labels, steps=200, device="cpu", settings=TINY | {"network.width": 12})
    return folder
