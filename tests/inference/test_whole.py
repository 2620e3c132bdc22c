import numpy as np
import pytest
import torch
from inference.fake_outputs import FakeModel, segmented
from scipy import ndimage

import affseg
from affseg.blockwise import plan
from affseg.blockwise.runner import ThreadRunner
from affseg.inference.own_model import NetworkPredictor
from affseg.inference.predictor import StoredPredictor
from affseg.inference.whole_image import local_runner
from affseg.network.model import load_model
from affseg.ops.fragments import score_edges
from affseg.progress import NO_MONITOR, Cancelled, CancelToken, Monitor
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image

from helpers import cells

NEAREST = [(-1, 0, 0), (0, -1, 0), (0, 0, -1)]


@pytest.fixture
def model(trained):
    return load_model(trained, torch.device("cpu"))


def test_objects_that_cross_blocks_come_out_whole(model, monkeypatch):
    one_block = segmented(model, cells(1).raw).objects.read()
    monkeypatch.setitem(plan.BLOCK, 2, (64, 80))
    scores = affseg.evaluate(segmented(model, cells(1).raw).objects, one_block)
    assert scores.objects > 50
    assert scores.ap[0.8] > 0.95


@pytest.mark.parametrize("thick_planes", [False, True])
def test_one_object_that_winds_through_all_blocks_has_one_id(monkeypatch, thick_planes):
    truth = np.zeros((20, 48, 48), int)
    for z in (2, 12):
        for y in (3, 19, 35):
            truth[z : z + 6, y : y + 8, 3:45] = 1
        truth[z : z + 6, 3:27, 37:45] = truth[z : z + 6, 19:43, 3:11] = 1
    truth[2:18, 35:43, 37:45] = 1
    # A neighbour that touches it exactly on the face of a block.
    truth[2:8, 11:16, 14:30], truth[2:8, 16:19, 14:30] = 2, 1
    same = [(truth == ndimage.shift(truth, np.negative(offset), order=0)) & (truth > 0) for offset in NEAREST]
    outputs = np.stack([*same, truth > 0]).astype(np.float32)
    model = FakeModel(NEAREST, **{"data.thick_planes": thick_planes, "data.objects_fill": False})
    one_block = segmented(model, outputs, axes="czyx").objects.read()
    monkeypatch.setitem(plan.BLOCK, 3, (10, 16, 16))
    result = segmented(model, outputs, axes="czyx")
    assert all((truth[block.box.slices] == 1).any() for block in plan.BlockPlan(truth.shape))
    assert result.count == 2
    assert affseg.evaluate(result.objects, truth).ap50 == affseg.evaluate(result.objects, one_block).ap[0.75] == 1


@pytest.mark.parametrize("offsets", [[*NEAREST, (-3, 0, 0), (0, -9, 0), (0, 0, -4)], [*NEAREST[1:], (0, -4, 0)]])
def test_the_graph_across_blocks_is_that_of_the_same_fragments_in_one_piece(monkeypatch, offsets):
    monkeypatch.setitem(plan.BLOCK, 3, (4, 8, 17))
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(2, 1, 9, 30, 40)), (0, 0, 1, 2, 2))
    outputs = (0.65 + 5 * noise + np.random.default_rng(1).normal(0, 0.02, (2, len(offsets) + 1, 9, 30, 40))).clip(0, 1)
    flat = {"data.by_plane": NEAREST[0] not in offsets, "data.objects_fill": False}
    result = segmented(FakeModel(offsets, **flat), outputs.astype(np.float32), axes="sczyx")
    fragments, edges = result.fragments.array, result.graph.edges
    parts = [score_edges(fragments[n], outputs[n, :-1].astype(np.float32), offsets) for n in range(2)]
    np.testing.assert_array_equal(edges.pairs, np.concatenate([part.pairs for part in parts]))
    np.testing.assert_array_equal(edges.support, np.concatenate([part.support for part in parts]))
    np.testing.assert_allclose(edges.affinity, np.concatenate([part.affinity for part in parts]), atol=0.002)
    np.testing.assert_array_equal(result.graph.sizes[1:], np.bincount(fragments.ravel().astype(int))[1:])
    for fragment, (sample, *slices) in enumerate(ndimage.find_objects(fragments.astype(int)), 1):
        assert (result.fragment_boxes.samples[fragment], result.fragment_boxes.box(fragment).slices) == (
            sample.start,
            tuple(slices),
        )


def test_a_2d_network_gives_3d_objects_across_blocks(model, monkeypatch):
    settings = model.settings.model_copy(update={"data": model.settings.data.model_copy(update={"by_plane": True})})
    model.settings = settings
    monkeypatch.setitem(plan.BLOCK, 3, (2, 96, 192))
    drifting = [np.stack([np.roll(a, z, 1) for z in range(5)]) for a in (cells(1).raw, cells(1).labels)]
    assert affseg.evaluate(segmented(model, drifting[0]).objects, drifting[1]).ap50 > 0.7


def test_more_objects_than_16_bits_hold_keep_their_ids(monkeypatch):
    monkeypatch.setitem(plan.BLOCK, 2, (256, 256))
    outputs = np.zeros((3, 520, 520), np.float32)
    outputs[2, ::2, ::2] = 1
    objects = segmented(
        FakeModel([(-1, 0), (0, -1)], **{"data.objects_fill": False}), outputs, axes="cyx"
    ).objects.read()
    np.testing.assert_array_equal(np.sort(objects[::2, ::2], None), np.arange(260**2) + 1)


def test_blocks_that_are_masked_out_or_blank_never_reach_the_network(model, monkeypatch):
    monkeypatch.setitem(plan.BLOCK, 2, (64, 64))
    raw, mask, asked, predict = cells(1).raw.copy(), np.ones((192, 192), bool), [], NetworkPredictor.predict
    raw[:64], mask[:, 60:] = 0, False
    monkeypatch.setattr(
        NetworkPredictor, "predict", lambda *given, **more: asked.append(given) or predict(*given, **more)
    )
    objects = segmented(model, raw, mask=mask).objects.read()
    assert len(asked) == 2
    assert np.count_nonzero(objects) == np.count_nonzero(objects[64:, :60]) > 7000


def test_blockwise_prediction_equals_whole(model, monkeypatch, tmp_path):
    expected = affseg.predict(model, cells(1).raw).read()
    monkeypatch.setitem(plan.BLOCK, 2, (50, 80))
    exact = affseg.predict(model, cells(1).raw, tmp_path / "exact.zarr", dtype="float32").read()
    rounded = affseg.predict(model, cells(1).raw, tmp_path / "rounded.zarr").read()
    np.testing.assert_allclose(exact, expected, atol=1e-5)
    assert rounded.dtype == np.uint8
    assert np.abs(rounded - 255 * expected).max() < 0.51


def test_stored_8_bit_affinities_give_the_same_objects_and_have_no_ties(model, tmp_path):
    stored = affseg.predict(model, cells(1).raw, tmp_path / "outputs.zarr")
    assert affseg.evaluate(affseg.segment(model, stored), affseg.segment(model, cells(1).raw)).ap[0.8] > 0.95
    flat = as_image(np.full((3, 40, 40), 100, np.uint8), ImageSpec(axes="cyx"))
    values = StoredPredictor(flat, model.settings, [(-1, 0), (0, -1)]).predict(flat.box, 0).values[0]
    assert len(np.unique(values)) > 1500
    assert ((values * 255).round() == 100).all()


def test_the_slider_changes_only_the_table(model):
    result = segmented(model, cells(1).raw)
    merged, split = result.with_threshold(0.02), result.with_threshold(0.99)
    assert merged.fragments is split.fragments
    assert merged.count < result.count < split.count


def test_segmenting_can_be_cancelled(model):
    token = CancelToken()
    with pytest.raises(Cancelled):
        segmented(model, cells(1).raw, Monitor(lambda _: token.cancel(), token))


def test_blocks_share_out_the_cores_and_leave_other_threads_all_of_them():
    def cores_of(runner):
        return {cores for _, cores in runner.map(lambda _: torch.get_num_threads(), range(8), NO_MONITOR, "")}

    usual = torch.get_num_threads()
    torch.set_num_threads(64)
    try:
        runner = local_runner(1000)
        assert (runner.width, cores_of(runner), cores_of(ThreadRunner(1))) == (4, {16}, {64})
    finally:
        torch.set_num_threads(usual)
