"""Odd but real objects go through correcting, the queue, the table, the report and the classes.

AFFSEG_MANY_OBJECTS=100000 makes the crowded case that large.
"""

import contextlib
import math
import os
import re

import numpy as np
import pytest
import torch
from fake_results import ball, fake_result, read_all
from scipy import ndimage

from affseg import InputError
from affseg.analysis.classes.extractors import EncoderMeans
from affseg.analysis.classes.features import describe_objects
from affseg.analysis.classes.last_layer import fit_last_layer
from affseg.analysis.correcting import edits, holes, seeded
from affseg.analysis.correcting.corrections import Corrections
from affseg.analysis.measuring.object_matches import compare_objects
from affseg.analysis.measuring.tables import tabulate
from affseg.analysis.report.contents import ReportContents
from affseg.analysis.report.page import write_report
from affseg.analysis.reviewing.foreground_stats import measure_foreground
from affseg.analysis.reviewing.queue import ReviewQueue
from affseg.network import unet
from affseg.network.model import Model, ModelInfo
from affseg.progress import NO_MONITOR
from affseg.settings.choices import apply
from affseg.settings.schema import Settings
from affseg.store.image import StoredArray
from affseg.store.opening import as_image, as_labels

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def squares(count, width):
    side = math.ceil(math.sqrt(count))
    return np.kron(np.arange(1, side**2 + 1).reshape(side, side), np.ones((width, width), int))


OBJECTS = {
    "none": np.zeros((20, 20), int),
    "one": ball((20, 20), (9, 9), 5).astype(int),
    "one that fills the image": np.ones((20, 20), int),
    "5 pixels": np.array([[1, 1, 0, 2, 2]]),
    "5 by 5 pixels": np.pad(squares(4, 2), (0, 1)),
    "one plane": squares(9, 5)[None],
    "many": squares(int(os.environ.get("AFFSEG_MANY_OBJECTS", "400")), 3),
}


def each(names):
    return pytest.mark.parametrize("ids", [OBJECTS[name] for name in names], ids=list(names))


def picture(ids, channels=1):
    return np.random.default_rng(0).normal(10, 1, (channels, *ids.shape)) + 5 * (ids > 0)


def opened(ids, raw):
    space = "zyx"[-ids.ndim :]
    labels = as_labels(StoredArray(ids, "labels", space, is_volume=ids.ndim == 3))
    return labels, as_image(StoredArray(raw, "raw", "c" + space, is_volume=ids.ndim == 3))


def report_of(table, folder, matches=None):
    write_report(ReportContents("odd", table, matches=matches), folder / "report.html")
    page = re.sub(r'src="[^"]*"', "", (folder / "report.html").read_text(encoding="utf-8"))
    assert not re.search(r"(?<![a-z])(nan|inf)(?![a-z])", page)
    return page


def features_of(ids, raw):
    settings = apply(Settings(), {"network.width": 4, "data.by_plane": ids.ndim == 3})
    info = ModelInfo(settings=settings, channels=len(raw), voxel_size=(1,) * ids.ndim)
    extractor = EncoderMeans(Model(info, unet.initialised(settings, len(raw)).state_dict(), torch.device("cpu")))
    labels, image = opened(ids, raw)
    return describe_objects(extractor, extractor.prepare(image), labels, NO_MONITOR)


@each(OBJECTS)
def test_every_gesture_is_made_or_refused_and_the_table_and_the_report_follow(ids, tmp_path):
    result = fake_result(ids, raw=picture(ids)[0], strength=0.7)
    corrections, first, last = Corrections(result, tmp_path / "c"), (0,) * ids.ndim, tuple(n - 1 for n in ids.shape)
    queue, table = ReviewQueue(corrections.current, measure_foreground(result)), None
    gestures = [
        lambda corrected: queue.edit_for(best) if (best := queue.best()) else edits.discard_all(),
        lambda corrected: seeded.split(corrected, 0, [first, (*first[:-1], 1)]),
        lambda corrected: edits.merge(corrected, [corrected.object_at(0, first), corrected.object_at(0, last)]),
        lambda corrected: edits.delete(corrected, [corrected.object_at(0, last)]),
        lambda corrected: edits.stroke(corrected, None, np.array([first]), (0, 1, 1)[-ids.ndim :], 0),
        holes.fill_holes,
        lambda corrected: edits.paint(corrected, 0, np.ones(ids.shape, bool), corrected.box, 0),
    ]
    for gesture in gestures:
        corrected = corrections.current
        queue, table = queue.updated_for(corrected), tabulate(corrected, {"raw": result.image}, NO_MONITOR, table)
        names, sizes = np.unique(labels := read_all(corrected), return_counts=True)
        np.testing.assert_array_equal(table.rows[["id", "voxels"]].T, [names[names > 0], sizes[names > 0]])
        assert table.rows["confidence"].between(0, 1).all()
        with contextlib.suppress(InputError):
            corrections.apply(gesture(corrected))
    assert f"Objects: {len(np.unique(labels[labels > 0])):,}." in report_of(table, tmp_path)
    assert corrections.current.count == 0
    while corrections.undo():
        pass
    np.testing.assert_array_equal(read_all(corrections.current), ids)


@each(list(OBJECTS)[1:])
def test_forty_channels_are_measured_and_reported_under_the_largest_ids(ids, tmp_path):
    raw, names = picture(ids, 40), np.unique(ids[ids > 0])
    labels, image = opened(large(ids), raw)
    table = tabulate(labels, {"": image}, NO_MONITOR)
    np.testing.assert_array_equal(table.rows["id"], np.unique(large(ids)[ids > 0]))
    np.testing.assert_allclose(table.rows["mean_intensity_39"], ndimage.mean(raw[39], ids, names))
    assert table.find(0, 2**64 - 4) == len(names) - 1
    page = report_of(table, tmp_path, compare_objects(labels, opened(ids, raw)[0], NO_MONITOR))
    assert f"{len(names):,} correct" in page
    assert "max intensity, 39" in page


@pytest.mark.parametrize("value", [0, 1e30, np.nan, np.inf])
def test_a_constant_image_is_reported(value, tmp_path):
    labels, image = opened(ids := squares(4, 3), np.full((1, *ids.shape), value, np.float32))
    assert "Objects: 4." in report_of(tabulate(labels, {"": image}, NO_MONITOR), tmp_path)


def large(ids):
    """In the same order, up to the largest id that is not reserved."""
    return np.where(ids > 0, ids.astype(np.uint64) + np.uint64(2**64 - 4 - int(ids.max())), np.uint64(0))


@each(OBJECTS)
def test_features_do_not_depend_on_the_ids_and_two_examples_classify_the_rest(ids):
    raw = picture(ids, 1 if ids is OBJECTS["many"] else 40)
    features = features_of(ids, raw)
    assert features.ids.tolist() == np.unique(ids[ids > 0]).tolist()
    np.testing.assert_array_equal(features_of(large(ids), raw).values, features.values)
    if len(features.ids) > 1:
        layer = fit_last_layer(features.values[:2], np.arange(2), features.population(len(raw))).layer
        assert layer.chances(features.values)[:2].argmax(1).tolist() == [0, 1]
