"""The shipped model, on simulated pictures that it has not been trained on."""

import pickle

import numpy as np
import pytest
import tifffile
import torch
from scipy import ndimage

import affseg
from affseg.errors import InputError
from affseg.inference import general
from affseg.inference.result import MODEL, open_segmentation
from affseg.network.model import load_model
from affseg.pipelines.inputs import RunOptions
from affseg.pipelines.models import open_model
from affseg.pipelines.segment_interactive import segment_into
from affseg.progress import NO_MONITOR
from affseg.store.opening import as_image

from helpers import cells, photo, scattered

DISCS = scattered(128, 9)


def ap50(found, truth):
    return affseg.evaluate(found, truth).ap50


@pytest.mark.parametrize("polarity", [1, -1])
def test_bright_and_dark_objects_are_found_without_labels(polarity):
    assert ap50(affseg.segment("general", 2000 + polarity * photo(DISCS).astype(float)), DISCS) == 1


def test_cells_that_fill_the_picture_are_found_without_labels():
    specimen = cells(0, (128, 128))
    assert ap50(affseg.segment("general", specimen.raw), specimen.labels) > 0.6


@pytest.mark.parametrize(("radius", "side", "count"), [(4, 96, 25), (40, 400, 4)])
def test_the_size_of_objects_is_found(radius, side, count):
    truth = scattered(side, count, radius)
    image = as_image(photo(truth))
    model = open_model("general").for_image(image, 0, NO_MONITOR).model
    assert model.info.image_diameter == pytest.approx(2 * radius, rel=0.25)
    assert ap50(affseg.segment(model, image), truth) > 0.9


def test_an_empty_field_has_no_objects_and_no_size(caplog):
    assert not affseg.segment("general", photo(0 * DISCS)).read().any()
    assert "size of objects in the array was not found" in caplog.text


@pytest.mark.parametrize("mixing", [[[1], [1], [1]], [[1, 0], [0, 1], [0.5, 0.5]], [[0.2] * 5] * 3])
def test_any_channels_give_what_their_mixture_gives(mixing):
    shipped, mixing = general.load_general(), torch.tensor(mixing, dtype=torch.float32)
    raw = torch.rand(1, mixing.shape[1], 32, 32, generator=torch.Generator().manual_seed(0))
    adapted = general.with_channels(shipped, mixing.shape[1]).network(raw, ["affinities"])
    mixed = shipped.network(torch.einsum("ic,bcyx->biyx", mixing, raw), ["affinities"])
    torch.testing.assert_close(adapted["affinities"], mixed["affinities"], atol=1e-3, rtol=1e-3)


def test_the_planes_of_a_volume_are_linked_into_objects():
    z, y, x = np.ogrid[:14, :64, :64]
    truth = np.zeros((14, 64, 64), np.uint16)
    for number, (a, b, c) in enumerate([(4, 16, 18), (9, 20, 46), (6, 46, 30)], 1):
        truth[(3 * (z - a)) ** 2 + (y - b) ** 2 + (x - c) ** 2 < 11**2] = number
    found = affseg.segment("general", photo(truth), axes="zyx", voxel_size=(3, 1, 1))
    assert ap50(found.read(), truth) == 1


def test_a_saved_result_keeps_the_model_with_the_size_that_it_was_given(tmp_path):
    image = as_image(ndimage.zoom(photo(DISCS[:64, :64]), 3, order=1))
    made = segment_into(open_model("general", diameter=54), image, tmp_path, NO_MONITOR, RunOptions())
    assert load_model(made.folder / MODEL, torch.device("cpu")).info.image_diameter == 54
    again = open_segmentation(made.folder, image).get_predictor()
    assert again.is_resampled
    assert again.settings == made.settings


def test_it_reaches_a_worker_with_its_settings():
    model = open_model("general", {"segment.threshold": 0.3}, diameter=20)
    assert pickle.loads(pickle.dumps(model)).identity == model.identity != open_model("general").identity


def test_each_image_of_a_batch_has_its_own_size(tmp_path, caplog):
    for name, radius in (("small", 5), ("large", 15)):
        tifffile.imwrite(tmp_path / f"{name}.tif", photo(scattered(160, 4, radius)))
    with caplog.at_level("INFO", "affseg"):
        affseg.segment("general", str(tmp_path / "*.tif"))
    sizes = [float(text.split("about ")[1].split()[0]) for text in caplog.messages if "pixels across" in text]
    assert sizes == pytest.approx([30, 10], rel=0.25)


def test_a_path_that_exists_wins_over_the_word(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    general.with_channels(general.load_general(), 7).save(tmp_path / "general")
    assert open_model("general").own_model.info.channels == 7


def test_an_impossible_diameter_is_refused():
    with pytest.raises(InputError, match=r"takes diameters of 4 to \d+ pixels, not 900"):
        affseg.segment("general", photo(DISCS), diameter=900)


def test_the_file_is_small_enough_to_ship():
    assert general.GENERAL_PATH.stat().st_size < 8_000_000
