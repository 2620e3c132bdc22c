import numpy as np
import pytest
import torch
from scipy import ndimage

import affseg
from affseg.errors import InputError
from affseg.inference import general
from affseg.network.model import Model
from affseg.settings.defaults import DataFacts
from affseg.settings.fine_tuning import suits_general
from affseg.store.project import Project

from helpers import cells, photo, scattered

DISCS = scattered(128, 9)
QUICK = {"validation.share": 0, "snapshots.interval": 0, "training.batch": 2}


def train(folder, labels=DISCS, raw=None, *, steps=1, settings=None, **more):
    raw = photo(DISCS) if raw is None else raw
    return affseg.train(folder, raw, labels, steps=steps, settings=QUICK | (settings or {}), device="cpu", **more)


def test_one_step_from_the_default_start_finds_the_objects_and_one_from_scratch_does_not(tmp_path):
    specimen = cells(0, (128, 128))

    def ap50(start):
        model = train(tmp_path / str(start), specimen.labels, specimen.raw, start=start)
        return affseg.evaluate(affseg.segment(model, specimen.raw), specimen.labels).ap50

    assert ap50(None) > 0.7
    assert ap50("none") < 0.2


@pytest.mark.parametrize(
    ("shape", "diameter", "single_planes", "choices", "expected"),
    [
        ((256, 256), 20, False, {}, True),
        ((256, 256), 20, False, {"training.batch": 2}, True),
        ((40, 256, 256), 20, True, {}, True),
        ((40, 256, 256), 20, False, {"data.thick_planes": True}, False),
        ((256, 256), 5, False, {}, False),
        ((999, 999), 200, False, {}, False),
        ((256, 256), 20, False, {"network.depth": 2}, False),
    ],
)
def test_it_is_the_default_for_the_networks_that_it_fits(shape, diameter, single_planes, choices, expected):
    facts = DataFacts(shape, (1,) * len(shape), True, (diameter,) * len(shape), 10, 20, False, single_planes)
    assert suits_general(facts, choices) is expected


@pytest.mark.parametrize(
    ("sparse", "fills", "expected"), [(False, False, False), (True, False, True), (False, True, True)]
)
def test_many_complete_labels_on_a_background_start_from_scratch(sparse, fills, expected):
    facts = DataFacts((256, 256), (1, 1), True, (20, 20), 10, 500, fills, False, sparse=sparse)
    assert suits_general(facts, {}) is expected


@pytest.mark.parametrize(("plane_spacing", "expected"), [(1, True), (5, False)])
def test_a_3d_network_starts_from_it_if_the_planes_are_thin(plane_spacing, expected):
    facts = DataFacts((40, 256, 256), (plane_spacing, 1, 1), True, (20, 20, 20), 10, 500, False, False)
    assert suits_general(facts, {}) is expected


def test_what_the_user_teaches_wins(tmp_path):
    whole = scattered(192, 9, radius=15)
    nuclei = whole * ndimage.binary_erosion(whole, iterations=7)
    raw = photo(whole) + 0.2 * photo(nuclei, seed=1)
    assert affseg.evaluate(affseg.segment("general", raw, diameter=30), whole).ap50 > 0.8
    stroke = np.zeros(whole.shape, bool)
    stroke[:8] = True
    model = train(tmp_path, np.where(nuclei <= 4, nuclei, 0), raw, steps=40, sparse=True, mask=stroke)
    assert affseg.evaluate(affseg.segment(model, raw), nuclei).ap50 > 0.8


def test_a_later_general_model_changes_nothing_in_a_project(tmp_path, monkeypatch):
    first = train(tmp_path / "project", start="general")
    shipped = general.load_general()
    halved = {name: tensor / 2 for name, tensor in shipped.network.state_dict().items()}
    monkeypatch.setattr(general, "GENERAL_PATH", tmp_path / "later.safetensors")
    Model(shipped.info, halved, shipped.device).save(general.GENERAL_PATH)

    assert train(tmp_path / "project", start="general").info.step == 2
    with pytest.raises(InputError, match="did not start from none"):
        train(tmp_path / "project", start="none")
    Project(tmp_path / "project").archive_training()
    torch.testing.assert_close(train(tmp_path / "project").network.state_dict(), first.network.state_dict())


@pytest.mark.parametrize("fault", ["damaged", "missing"])
def test_without_a_sound_file_only_training_from_scratch_works(tmp_path, monkeypatch, caplog, fault):
    if fault == "damaged":
        (tmp_path / "general.safetensors").write_bytes(general.GENERAL_PATH.read_bytes()[:-4] + b"oops")
    monkeypatch.setattr(general, "GENERAL_PATH", tmp_path / "general.safetensors")
    complaint = f"general model .* is {fault}. Install napari-affseg again"
    with pytest.raises(InputError, match=complaint):
        affseg.segment("general", photo(DISCS))
    with pytest.raises(InputError, match=complaint):
        train(tmp_path / "project", start="general")
    assert not (tmp_path / "project").exists()
    assert train(tmp_path / "project").info.started_from is None
    assert "This training starts from scratch" in caplog.text
