import threading

import numpy as np
import pytest
import torch
from training.builders import dense, discs, pair_of, training_set_of

from affseg.network.outputs import BOUNDARY_HEAD, WATERSHED_INPUTS
from affseg.ops.codes import BACKGROUND, HIDDEN, UNFINISHED, UNPAINTED
from affseg.settings.choices import FIELDS, apply
from affseg.training.augment import Augmenter
from affseg.training.objectives import Batches, make_targets

from helpers import nuclei

CPU = torch.device("cpu")
SWITCHES = [key for key in FIELDS if f"{key}_strength" in FIELDS]
GEOMETRIC = ["augment.mirror", "augment.transpose", "augment.rotation", "augment.zoom", "augment.elastic"]


def only(*switches):
    return {key: key in switches for key in SWITCHES}


def batches_of(pair, choices=None):
    training_set, settings = training_set_of(pair, choices)
    return Batches(training_set.sampler, settings, CPU)


def test_without_augmentation_a_patch_is_its_crop():
    batches = batches_of(dense(), only())
    np.testing.assert_allclose(batches.get(0)[0], batches.crops(0)[0], atol=1e-4)


@pytest.mark.parametrize("ndim", [2, 3])
def test_raw_and_labels_move_together_and_stay_within_the_crop(ndim):
    settings = training_set_of(dense(nuclei() if ndim == 3 else None), only(*GEOMETRIC, "augment.slipped_planes"))[1]
    augmenter = Augmenter(settings, (1.0,) * ndim, planes_are_special=True)
    position = np.indices(augmenter.crop)
    flat = np.ravel_multi_index(position, augmenter.crop).astype(np.int32)
    raw, codes = augmenter(
        torch.tensor(np.stack([position] * 16)).float(), torch.tensor(np.stack([flat] * 16)), np.random.default_rng(0)
    )
    np.testing.assert_allclose(raw, np.stack(np.unravel_index(codes.numpy(), augmenter.crop), axis=1), atol=0.501)
    # Reading beyond the crop would smear its edge over the patch.
    on_edge = (raw[:, -2:] == 0) | (raw[:, -2:] == augmenter.crop[-1] - 1)
    assert on_edge.float().mean() < 1e-3
    if ndim == 3:
        assert raw[:, 0].std((-2, -1)).max() < 1e-3


def test_cubic_voxels_take_all_48_orientations():
    settings = training_set_of(dense(nuclei()), only("augment.mirror", "augment.transpose"))[1]
    augmenter = Augmenter(apply(settings, {"training.patch": (2, 2, 2)}), (1, 1, 1), planes_are_special=False)
    corners = torch.arange(8, dtype=torch.int32).view(2, 2, 2).repeat(600, 1, 1, 1)
    raw, codes = augmenter(corners[:, None].float(), corners, np.random.default_rng(0))
    assert torch.equal(raw[:, 0], codes.float())
    assert len(codes.unique(dim=0)) == 48


def test_intensity_changes_leave_the_targets_alone():
    plain, changed = (batches_of(dense(), only(*on)).get(0) for on in ((), set(SWITCHES) - set(GEOMETRIC)))
    assert not torch.allclose(plain[0], changed[0], atol=0.01)
    assert torch.equal(plain[1].values.heads[BOUNDARY_HEAD], changed[1].values.heads[BOUNDARY_HEAD])


def test_a_batch_depends_on_its_number_and_not_on_what_came_before():
    first, second = batches_of(dense()), batches_of(dense())
    assert not torch.equal(first.get(0)[0], first.get(1)[0])
    assert torch.equal(first.get(2)[0], second.get(2)[0])


def test_reading_ahead_gives_the_same_batches_and_leaves_no_thread(monkeypatch):
    pair = pair_of(*discs((128, 1024)))
    expected = [batches_of(pair).get(number)[0] for number in range(0, 32, 8)]
    monkeypatch.setattr("affseg.training.sampler.MEMORY_BUDGET", 1)
    before, batches = set(threading.enumerate()), batches_of(pair)
    assert all(torch.equal(batches.get(8 * group)[0], raw) for group, raw in enumerate(expected))
    (reader,) = set(threading.enumerate()) - before
    batches.close()
    assert not reader.is_alive()


def test_unpainted_objects_are_never_labelled_as_background(monkeypatch):
    # A pasted object may land beside an unpainted one, which then lies in its rim.
    monkeypatch.setattr("affseg.training.objectives._PASTED_SHARE", 0)
    _, labels = discs()
    painted = labels % 3 == 1
    mask = (labels == 0) & (np.indices(labels.shape)[0] < 100)
    # The raw tells the truth: it is 0 on background, 1 on painted objects and -1 on the others.
    raw = np.sign(labels) * np.where(painted, 1.0, -1.0)
    choices = only("augment.mirror", "augment.transpose") | {"data.percentiles": (0, 100)}
    batches = batches_of(pair_of(raw, labels * painted, mask, sparse=True), choices)
    seen, targets = zip(*map(batches.get, range(10)), strict=True)
    unpainted = torch.cat(seen)[:, 0] < 0.25
    affinities, foreground = (torch.cat([target.weights[name] for target in targets]) for name in WATERSHED_INPUTS)
    inside = unpainted & unpainted.roll(1, 1) & unpainted.roll(1, 2)
    assert inside.any()
    assert foreground[:, 0][~unpainted].any()
    assert not foreground[:, 0][unpainted].any()
    assert not affinities[:, :2].sum(1)[inside].any()


def test_foreground_counts_on_known_voxels_only():
    settings = training_set_of(dense(), {"targets.balance": False})[1]
    codes = torch.tensor([1, UNFINISHED, BACKGROUND, UNPAINTED, HIDDEN, 1, 1, 1], dtype=torch.int32).expand(1, 8, 8)
    targets = make_targets(codes, settings, (1, 1), sparse=True)
    assert targets.values["foreground"][0, 0, 4, :3].tolist() == [1, 1, 0]
    assert targets.weights["foreground"][0, 0, 4, :5].tolist() == [1, 1, 1, 0, 0]


def test_an_object_that_is_painted_on_some_planes_is_not_eroded_from_above():
    settings = training_set_of(dense(nuclei()), {"data.thick_planes": False, "targets.grow_boundary": 1})[1]
    codes = torch.full((1, 4, 8, 8), UNPAINTED, dtype=torch.int32)
    codes[:, 1:3] = 1
    targets = make_targets(codes, settings, (1, 1, 1), sparse=True)
    assert targets.values["affinities"][0, 0, :, 4, 4].tolist() == [0, 0, 1, 0]
    assert (targets.weights["affinities"][0, 0, :, 4, 4] > 0).tolist() == [False, False, True, False]
