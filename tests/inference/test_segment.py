import numpy as np
import pytest
from fake_results import ball, same_objects, save_segmentation
from inference.fake_outputs import FakeModel, segmented
from scipy import ndimage

import affseg
from affseg.blockwise import plan
from affseg.geometry import Box
from affseg.inference.result import open_segmentation
from affseg.inference.view import segment_box
from affseg.progress import NO_MONITOR
from affseg.settings.schema import TypicalObject

FLAT = [(-1, 0), (0, -1)]
IN_PLANE = [(0, -1, 0), (0, 0, -1)]


def model_of(offsets, size, area, **choices):
    return FakeModel(offsets, TypicalObject(size=size, area=area), **choices)


def outputs_for(inside, certainty=0.99):
    """What a 2D network gives for the mask `inside`, in each plane."""
    edges = [inside & np.roll(inside, 1, axis) for axis in (-2, -1)]
    return np.stack([*(edge * certainty for edge in edges), inside]).astype(np.float32)


@pytest.fixture
def doubtful_objects():
    """Five discs, of which the first three deserve to stay, and their outputs."""
    discs = [(12, 0.99), (12, 0.92), (3, 0.99), (3, 0.92), (12, 0.8)]
    labels = sum(n * ball((40, 200), (20, 40 * n - 20), radius) for n, (radius, _) in enumerate(discs, 1))
    return labels, outputs_for(labels > 0, np.array([0, *(certainty for _, certainty in discs)])[labels])


@pytest.mark.parametrize("block", [(64, 256), (20, 20)])
def test_a_faint_object_is_dropped_and_a_small_one_must_be_surer(doubtful_objects, block, monkeypatch):
    monkeypatch.setitem(plan.BLOCK, 2, block)
    labels, outputs = doubtful_objects
    result = segmented(model_of(FLAT, 440, 440, **{"segment.certainty": 0.9}), outputs, axes="cyx")
    assert result.objects.read()[20, 20::40].astype(bool).tolist() == [True, True, True, False, False]
    assert result.lut.max() == result.count == 3
    assert affseg.evaluate(result.objects, labels * (labels <= 3)).ap50 == 1


def test_settings_of_format_1_judge_whole_patches_whatever_their_size(doubtful_objects):
    labels, outputs = doubtful_objects
    result = segmented(FakeModel(FLAT, **{"segment.certainty": 0.9}), outputs, axes="cyx")
    assert same_objects(result.objects.read(), labels * (labels <= 4))


def test_the_slider_of_a_reopened_result_still_drops_them(doubtful_objects, tmp_path):
    result = segmented(model_of(FLAT, 440, 440, **{"segment.certainty": 0.9}), doubtful_objects[1], axes="cyx")
    save_segmentation(result, tmp_path / "result")
    assert open_segmentation(tmp_path / "result", result.image).with_threshold(0.4).count == 3


def test_a_checkerboard_in_the_foreground_leaves_no_comb_in_the_outline():
    distance = np.hypot(*np.indices((64, 64)) - 31.5)
    outputs = outputs_for(distance < 24)
    outputs[-1] = (0.5 + (20 - distance) / 12 + 0.2 * (-1) ** np.indices((64, 64)).sum(0)).clip(0, 1)
    combed, smooth = (
        affseg.measure(segmented(model, outputs, axes="cyx").objects)["perimeter"].sum()
        for model in (FakeModel(FLAT), model_of(FLAT, 1200, 1200))
    )
    assert combed > 1.5 * smooth
    assert smooth == pytest.approx(2 * np.pi * 20, rel=0.05)


@pytest.fixture
def stacked_balls():
    """Two that touch along z, and what a 2D network sees of them."""
    upper, lower = (ball((48, 40, 40), (z, 20, 20), 10) for z in (15, 33))
    labels = np.where(np.arange(48)[:, None, None] < 24, upper, 2 * lower)
    # A network is less sure near an outline, and so in all of a small section.
    depth = np.stack([ndimage.distance_transform_edt(plane) for plane in labels > 0])
    return labels, outputs_for(labels > 0, (depth / 6).clip(0, 1))


@pytest.mark.parametrize("block", [(64, 64, 64), (16, 24, 24)])
def test_planes_are_lifted_into_objects_that_end_at_their_waist(stacked_balls, block, monkeypatch):
    monkeypatch.setitem(plan.BLOCK, 3, block)
    labels, outputs = stacked_balls
    choices = {"data.by_plane": True, "segment.threshold": 0.75}
    assert segmented(FakeModel(IN_PLANE, **choices), outputs, axes="czyx").count != 2
    result = segmented(model_of(IN_PLANE, 4000, 200, **choices), outputs, axes="czyx")
    assert affseg.evaluate(result.objects, labels).ap[0.85] == 1


def test_one_plane_of_a_volume_is_judged_by_the_size_of_sections(stacked_balls):
    model = model_of(IN_PLANE, 4000, 200, **{"data.by_plane": True, "segment.min_size": 1000})
    source = model.get_predictor(affseg.open_image(stacked_balls[1], axes="czyx"), NO_MONITOR)
    assert segment_box(source, Box((15, 0, 0), (16, 40, 40)), 0).count == 1
