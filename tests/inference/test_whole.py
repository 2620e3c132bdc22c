import numpy as np
import pytest
import torch

import affseg
from affseg.inference import whole
from affseg.network.model import load_model
from affseg.progress import UNWATCHED, Cancelled, CancelToken, Watcher
from affseg.store.opening import as_image

from helpers import cells


@pytest.fixture
def model(trained):
    return load_model(trained, torch.device("cpu"))


def segmented(model, data, watcher=UNWATCHED):
    return whole.segment_image(whole.predictor_for(model, as_image(data), watcher), None, watcher)


def test_objects_that_cross_blocks_come_out_whole(model, monkeypatch):
    one_block = segmented(model, cells(1).raw).objects.read()
    monkeypatch.setitem(whole.BLOCK, 2, (64, 80))
    scores = affseg.evaluate(segmented(model, cells(1).raw).objects, one_block)
    assert scores.objects > 50
    assert scores.ap[0.8] > 0.9


def test_a_2d_network_gives_3d_objects_across_blocks(model, monkeypatch):
    settings = model.settings.model_copy(update={"data": model.settings.data.model_copy(update={"by_plane": True})})
    model.settings = settings
    monkeypatch.setitem(whole.BLOCK, 3, (2, 96, 192))
    drifting = [np.stack([np.roll(a, z, 1) for z in range(5)]) for a in (cells(1).raw, cells(1).labels)]
    assert affseg.evaluate(segmented(model, drifting[0]).objects, drifting[1]).ap50 > 0.7


def test_the_slider_changes_only_the_table(model):
    result = segmented(model, cells(1).raw)
    merged, split = result.with_threshold(0.02), result.with_threshold(0.99)
    assert merged.fragments is split.fragments
    assert merged.count < result.count < split.count


def test_segmenting_can_be_cancelled(model):
    token = CancelToken()
    with pytest.raises(Cancelled):
        segmented(model, cells(1).raw, Watcher(lambda _: token.cancel(), token))
