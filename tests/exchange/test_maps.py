"""Boundary and foreground maps, as ilastik, PlantSeg and most published models give them."""

import numpy as np
import pytest
from scipy import ndimage
from skimage.segmentation import expand_labels, find_boundaries

import affseg
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.inference.affinity_format import NO_HINTS, NeedsOffsets
from affseg.inference.precomputed import PrecomputedAffinities
from affseg.progress import NO_MONITOR

from helpers import cells, scattered, write_zarr

APART = scattered(160, 12)
#: Each disc has a twin that touches it.
TOUCHING = np.maximum(APART, np.where(np.roll(APART, 13, 1), np.roll(APART, 13, 1) + 12, 0))
TISSUE = expand_labels(cells().labels, 9)


def soft(mask):
    return ndimage.gaussian_filter(mask.astype(np.float32), 0.7)


def walls(labels):
    return soft(find_boundaries(labels))


def classes(labels):
    """Background, interior and boundary, which add up to 1."""
    boundary = find_boundaries(labels) & (labels > 0)
    return [soft(labels == 0), soft((labels > 0) & ~boundary), soft(boundary)]


@pytest.mark.parametrize(
    ("truth", "maps", "told"),
    [
        (TISSUE, [walls(TISSUE)], "a boundary map in channel 0, in 2D"),
        (TISSUE, [1 - walls(TISSUE)], "a foreground map in channel 0"),
        (TISSUE, [1 - walls(TISSUE), walls(TISSUE)], "a boundary map in channel 1, in 2D"),
        (APART, [soft(APART > 0)], "a foreground map in channel 0"),
        (APART, [soft(APART == 0)], "a background map in channel 0"),
        (APART, [soft(APART == 0), soft(APART > 0)], "a foreground map in channel 1"),
        (TOUCHING, [soft(TOUCHING > 0), walls(TOUCHING)], "a boundary map in channel 1"),
        (TOUCHING, [walls(TOUCHING), soft(TOUCHING > 0)], "a boundary map in channel 0"),
        (TOUCHING, classes(TOUCHING), "a boundary map in channel 2"),
    ],
)
def test_maps_are_told_by_their_values_and_give_their_objects(caplog, truth, maps, told):
    values = np.dstack(maps).squeeze()
    found = affseg.segment(None, (values * 255).round().astype(np.uint8) if len(maps) == 2 else values)
    assert affseg.evaluate(found, truth).ap50 > 0.9
    assert told in caplog.text


def test_a_volume_of_boundaries_gives_cells_in_3d():
    truth = np.arange(1, 9).reshape(2, 2, 2).repeat(8, 0).repeat(16, 1).repeat(16, 2)
    assert affseg.evaluate(affseg.segment(None, walls(truth)[None], polarity="boundary"), truth).ap[0.7] == 1


def test_what_the_user_or_the_file_says_overrules_the_values(tmp_path, caplog):
    values = soft(APART > 0)
    affseg.segment(None, values, offsets="background")
    affseg.segment(None, write_zarr(tmp_path, values[None], channel_names=["Boundary"]))
    assert ["background map" in caplog.messages[0], "boundary map" in caplog.messages[-1]] == [True, True]
    with pytest.raises(NeedsOffsets, match="has 1 channel"):
        affseg.segment(None, values, offsets=["foreground", "boundary"])


def test_the_affinities_of_a_box_are_those_of_the_whole():
    image, box = affseg.open_image(np.stack(classes(TOUCHING))), Box((30, 31), (77, 90))
    predictor = PrecomputedAffinities(NO_HINTS, {}).get_predictor(image, NO_MONITOR)
    assert np.array_equal(predictor.predict(box, 0).values, predictor.predict(image.box, 0).values[:, *box.slices])


@pytest.mark.parametrize("maps", [[walls(APART)], [soft(APART > 0), walls(APART)], classes(APART)])
def test_a_map_is_never_taken_for_affinities(maps):
    with pytest.raises(InputError, match="Leave the offsets out"):
        affseg.segment(None, np.stack(maps), offsets=[(-1, 0), (0, -1), (-3, 0)][: max(len(maps), 2)])
