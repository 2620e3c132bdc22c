import json
import shutil

import numpy as np
import pytest
import torch
from fake_results import save_segmentation
from scipy import ndimage

import affseg
from affseg.blockwise import plan
from affseg.blockwise.events import BlockDone, PartialResult
from affseg.geometry import Box
from affseg.inference.own_model import predictor_for
from affseg.inference.result import is_segmentation, open_segmentation
from affseg.inference.view import segment_box
from affseg.network.model import load_model
from affseg.pipelines.inputs import RunOptions
from affseg.pipelines.segment_interactive import segment_into
from affseg.progress import NO_MONITOR, Cancelled, CancelToken, Monitor
from affseg.store.opening import as_image

from helpers import cells, write_zarr


@pytest.fixture
def model(trained, monkeypatch):
    monkeypatch.setitem(plan.BLOCK, 2, (128, 128))
    return load_model(trained, torch.device("cpu"))


@pytest.fixture
def image(tmp_path):
    return as_image(write_zarr(tmp_path / "raw.zarr", np.tile(cells(1).raw, 2)[:, :301]))


@pytest.mark.parametrize("keep_outputs", [False, True])
def test_a_result_opens_again_after_a_move_and_can_predict(model, image, tmp_path, keep_outputs):
    made = segment_into(model, image, tmp_path / "results", NO_MONITOR, RunOptions(keep_outputs=keep_outputs))
    opened = open_segmentation(shutil.move(made.folder, tmp_path / "moved"))
    objects, box = opened.objects.read(), Box((100, 90), (150, 200))
    np.testing.assert_array_equal(objects, affseg.segment(model, image).read())
    np.testing.assert_array_equal(opened.objects.stored.coarser_levels[0][3:, 5:], objects[6::2, 10::2])
    expected = predictor_for(model, image, NO_MONITOR).predict(box, 0).values
    np.testing.assert_allclose(opened.predict(box, 0).values, expected, atol=1 / 255 if keep_outputs else 1e-5)


def test_the_result_of_a_view_is_stored_with_its_place(model, image, tmp_path):
    view = segment_box(predictor_for(model, image, NO_MONITOR), Box((20, 30), (190, 250)), 0)
    saved = save_segmentation(view, tmp_path / "view")
    assert (saved.box, saved.sample, saved.objects.offset) == (view.box, 0, (20, 30))
    np.testing.assert_array_equal(saved.objects.read(), view.objects.read())
    boxes = [saved.fragment_boxes.box(fragment).slices for fragment in range(1, len(saved.lut))]
    assert boxes == ndimage.find_objects(view.fragments.array.astype(int))


def test_a_result_fills_in_resumes_and_is_then_only_opened(model, image, tmp_path):
    events, token = [], CancelToken()

    def stop_at_two(event):
        events.append(event)
        if sum(isinstance(heard, BlockDone) for heard in events) == 2:
            token.cancel()

    with pytest.raises(Cancelled):
        segment_into(model, image, tmp_path / "results", Monitor(stop_at_two, token), RunOptions())
    (folder,), (growing,) = (tmp_path / "results").iterdir(), (e for e in events if isinstance(e, PartialResult))
    done = np.zeros(image.shape, bool)
    for event in (e for e in events if isinstance(e, BlockDone)):
        done[event.box.slices] = True
    np.testing.assert_array_equal(growing.objects.array[...] > 0, done)
    np.testing.assert_array_equal(growing.objects.coarser_levels[0][...] > 0, done[::2, ::2])
    assert not is_segmentation(folder)
    made = segment_into(model, image, tmp_path / "results", NO_MONITOR, RunOptions())
    np.testing.assert_array_equal(made.objects.read(), affseg.segment(model, image).read())
    assert (
        segment_into(model, image, tmp_path / "results", Monitor(pytest.fail), RunOptions()).folder
        == made.folder
        == folder
    )


@pytest.mark.parametrize(
    ("change", "told"), [({"format_version": 99}, "newer"), ({"block": [7, 0]}, "fit"), ({"stop": [9, 9]}, "fit")]
)
def test_a_damaged_result_is_refused(model, tmp_path, change, told):
    image = as_image(cells().raw[:40, :40])
    manifest = segment_into(model, image, tmp_path, NO_MONITOR, RunOptions()).folder / "segmentation.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(affseg.InputError, match=told):
        open_segmentation(manifest.parent, image)
