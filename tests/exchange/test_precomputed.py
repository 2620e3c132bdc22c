"""Affinities that were made elsewhere."""

import numpy as np
import pytest
from exchange.foreign_packages import affinities_of, same_objects, tiles
from scipy import ndimage

import affseg
from affseg.blockwise.plan import BlockPlan
from affseg.cli.main import main
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.inference.affinity_format import NO_HINTS, AffinityHints
from affseg.inference.precomputed import PrecomputedAffinities
from affseg.progress import NO_MONITOR
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image

from helpers import cells, nuclei, write_zarr

NEGATIVE = [(-1, 0), (0, -1), (-4, 0), (0, -4), (-3, 3)]
MIXED = [(0, 5), (0, 1), (5, 0), (-1, 0), (0, -1)]


@pytest.mark.parametrize("offsets", [NEGATIVE, MIXED, [(1, 0), (0, 1), (4, 0), (0, 4)]])
@pytest.mark.parametrize(("scale", "dtype"), [(1, np.uint8), (255, np.uint8), (1, np.float32), (255, np.float64)])
def test_any_order_sign_scale_and_polarity_gives_the_objects_back(offsets, scale, dtype):
    for labels, inverted in ((tiles(), scale == 1), (tiles(gap=18), scale != 1)):
        values = affinities_of(labels, offsets) ^ inverted
        found = affseg.segment(None, (values * scale).astype(dtype), offsets=offsets)
        assert same_objects(found.read(), labels)


def test_positive_offsets_become_ours_in_any_box():
    labels, box = cells().labels, Box((20, 31), (77, 90))
    image = as_image(affinities_of(labels, [(0, 1), (1, 0)]), ImageSpec(axes="cyx"))
    source = PrecomputedAffinities(AffinityHints.parse("(0, 1) (1, 0)"), {}).get_predictor(image, NO_MONITOR)
    assert source.offsets == ((-1, 0), (0, -1))
    assert np.array_equal(source.predict(box, 0).affinities, affinities_of(labels, source.offsets)[:, *box.slices])
    assert np.array_equal(source.predict(box, 0).values, source.predict(image.box, 0).values[:, *box.slices])


@pytest.mark.parametrize(("width", "seeds"), [(1, "mutex"), (3, "distance")])
def test_the_faster_seeds_are_taken_only_where_boundaries_have_a_width(width, seeds):
    labels = cells().labels
    grown = labels * (ndimage.minimum_filter(labels, width) == ndimage.maximum_filter(labels, width))
    image = as_image(affinities_of(grown, NEGATIVE), ImageSpec(axes="cyx"))
    settings = PrecomputedAffinities(AffinityHints.parse(NEGATIVE), {}).get_predictor(image, NO_MONITOR).settings
    assert (settings.segment.seeds, settings.data.objects_fill) == (seeds, True)
    assert affseg.evaluate(affseg.segment(None, image, offsets=NEGATIVE), labels).ap50 > 0.95


@pytest.mark.parametrize("place", [0, 2])
def test_a_foreground_channel_and_a_stated_polarity_are_obeyed(place):
    labels, offsets = tiles(gap=18), [(-1, 0), (0, -1)]
    # As in torch_em, the background is one more object to the affinities.
    values = np.insert(1 - affinities_of(labels + 1, offsets), place, labels > 0, axis=0)
    offsets.insert(place, "foreground")
    assert same_objects(affseg.segment(None, values, offsets=offsets, polarity="boundary").read(), labels)


def test_a_gunpowder_volume_is_segmented_on_the_command_line_by_its_attributes(tmp_path, capsys):
    labels = nuclei().labels
    offsets = [[-1, 0, 0], [0, -1, 0], [0, 0, -1], *([0, y, x] for n in (3, 5, 7) for y, x in ((-n, 0), (0, -n)))]
    stated = {"neighborhood": offsets, "resolution": [8, 4, 4], "offset": [80, 0, 40]}
    path = write_zarr(tmp_path / "affs.zarr", 255 * affinities_of(labels, offsets), **stated)
    assert main(["segment", "none", str(path), str(tmp_path / "objects.zarr"), "--set=segment.min_size=1"]) == 0
    assert "9 affinities that are high inside objects" in "".join(capsys.readouterr())
    found = affseg.open_labels(tmp_path / "objects.zarr")
    assert (found.shape, found.voxel_size, found.offset) == (labels.shape, (8, 4, 4), (80, 0, 40))
    assert same_objects(found.read(), labels)


def test_objects_cross_the_faces_of_blocks():
    labels, offsets = tiles((32, 2200)), [(1, 0), (0, 1), (0, 7)]
    assert len(BlockPlan(labels.shape, 1)) > 1
    assert same_objects(affseg.segment(None, affinities_of(labels, offsets), offsets=offsets).read(), labels)


def test_affinities_within_planes_are_linked_across_them():
    labels, offsets = tiles((5, 64, 80), gap=18), [(0, 1, 0), (0, 0, 1)]
    for given in (offsets, [offset[1:] for offset in offsets]):
        assert same_objects(affseg.segment(None, affinities_of(labels, offsets), offsets=given).read(), labels)


def test_affinities_that_cover_part_of_the_raw_lie_in_their_place(tmp_path):
    labels, offsets = tiles(), [[-1, 0], [0, -1]]
    raw = as_image(write_zarr(tmp_path / "raw.zarr", labels, resolution=[4, 4], offset=[0, 0]))
    inner = affinities_of(labels, offsets)[:, 8:-8, 4:-4]
    apart = as_image(write_zarr(tmp_path / "affs.zarr", inner, resolution=[4, 4], offset=[32, 16], offsets=offsets))
    prediction = PrecomputedAffinities(NO_HINTS, {}, apart).get_predictor(raw, NO_MONITOR).predict(raw.box, 0)
    assert np.array_equal(prediction.affinities, np.pad(inner, [(0, 0), (8, 8), (4, 4)]))
    assert prediction.valid.sum() == inner[0].size
    with pytest.raises(InputError, match="voxel for voxel"):
        PrecomputedAffinities(NO_HINTS, {}, apart).get_predictor(as_image(nuclei().raw), NO_MONITOR)


@pytest.mark.parametrize(
    "text",
    [
        "foreground (-1,0) (0,-1)",
        '("foreground",\n[- 1, +0,][0, -1])',
        "['foreground', [-1, 0], [0, -1]]",
        "Foreground, (\N{MINUS SIGN}1, 0); (0, -1),",
    ],
)
def test_offsets_are_read_as_people_write_them(text):
    assert AffinityHints.parse(text).channels == ("foreground", (-1, 0), (0, -1))


@pytest.mark.parametrize(
    ("said", "gain", "reason"),
    [
        ({}, 1, "Give the offsets"),
        ({"offsets": NEGATIVE}, 1, "has 3 channel"),
        ({"offsets": NEGATIVE[:2]}, 1, "one channel more"),
        ({"offsets": NEGATIVE[1:4]}, 1, "nearest neighbour along y"),
        ({"offsets": [(-1, 0, 0), (0, -1, 0), (0, 0, -1)]}, 1, "for 3D"),
        ({"offsets": [(0, 0), (0, -1), (-1, 0)]}, 1, "cannot be used"),
        ({"offsets": "-1, 0, 0, -1"}, 1, "cannot be used"),
        ({"offsets": "(-1, 0) (0, -1) (-3, 0"}, 1, "cannot be used"),
        ({"offsets": [(-1.5, 0), (0, -1), (-3, 0)]}, 1, "cannot be used"),
        ({"offsets": NEGATIVE[:3], "polarity": "up"}, 1, "inside, or boundary"),
        ({"offsets": NEGATIVE[:3], "settings": {"training.batch": 2}}, 1, "has no effect"),
        ({"offsets": NEGATIVE[:3]}, 12, "logits"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_reason(said, gain, reason):
    with pytest.raises(InputError, match=reason):
        affseg.segment(None, affinities_of(tiles(), NEGATIVE[:3]) * np.float32(gain), **said)


def test_our_own_model_takes_no_offsets(trained):
    with pytest.raises(InputError, match="knows its own offsets"):
        affseg.segment(trained, cells().raw, offsets=NEGATIVE)
