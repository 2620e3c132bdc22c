import numpy as np
import pytest
import torch
from training.builders import pair_of, same_tensors

import affseg
from affseg.annotation.survey import Survey
from affseg.inference import general
from affseg.ops.certainty import anchored_certainty
from affseg.progress import NO_MONITOR
from affseg.store.project import Project
from affseg.training.anchor import SHARES, Anchor
from affseg.training.checkpoints import last_checkpoint, part_of
from affseg.training.training_set import Surveys

from helpers import cells, photo, scattered

DISCS = scattered(160, 12)
ONE_DISC = DISCS * (DISCS == 1)
START, END = {"weight": torch.zeros(1)}, {"weight": torch.ones(1)}


def train(folder, steps, labels=ONE_DISC, *, sparse=True, **settings):
    settings |= {"snapshots.interval": 0, "training.batch": 2, "training.mixed_precision": False}
    return affseg.train(folder, photo(DISCS), labels, sparse=sparse, steps=steps, settings=settings, device="cpu")


def checkpoint_of(folder):
    return last_checkpoint(Project(folder).checkpoints, NO_MONITOR).tensors


def share_for(first_loss, objects):
    """Of a loss that falls like a parabola, to 0 at the trained weights."""
    anchor = Anchor(START)
    anchor.weigh(END, lambda weights: first_loss * (1 - weights["weight"].item()) ** 2, objects)
    return anchor.share


def test_the_model_goes_further_the_more_labels_there_are_and_the_worse_its_start_fits_them():
    assert share_for(0.5, 1) == min(SHARES) < share_for(0.5, 30) < share_for(0.5, 10_000) == 1
    assert share_for(0.5, 1) < share_for(3, 1) < share_for(100, 1) == 1


def test_the_saved_model_lies_between_the_start_and_the_averaged_weights(tmp_path):
    model = train(tmp_path, 12)
    tensors = checkpoint_of(tmp_path)
    start, averaged = part_of(tensors, "anchor"), part_of(tensors, "averaged")
    assert start["costs"].all()
    share = SHARES[start["costs"].argmin()]
    assert share < 1
    expected = {name: share * end + (1 - share) * start[f"start.{name}"] for name, end in averaged.items()}
    torch.testing.assert_close(dict(model.network.state_dict()), expected)
    assert affseg.evaluate(affseg.segment(model, photo(DISCS)), DISCS).ap50 == 1


def test_resuming_gives_the_model_of_one_run(tmp_path):
    train(tmp_path / "resumed", 11)
    resumed, whole = train(tmp_path / "resumed", 2), train(tmp_path / "whole", 13)
    assert same_tensors(checkpoint_of(tmp_path / "resumed"), checkpoint_of(tmp_path / "whole"))
    assert same_tensors(resumed.network.state_dict(), whole.network.state_dict())


def test_complete_labels_are_not_held_back(tmp_path):
    model = train(tmp_path, 2, DISCS, sparse=False)
    assert model.info.started_from_general
    assert same_tensors(model.network.state_dict(), part_of(checkpoint_of(tmp_path), "averaged"))


def test_labels_that_are_known_by_heart_do_not_make_it_drop_all_else():
    assert 0.3 < anchored_certainty(0.3) < anchored_certainty(0.98) == anchored_certainty(0.999) < 0.95


def test_a_certainty_that_the_user_chose_is_kept(tmp_path):
    assert train(tmp_path, 1, **{"segment.certainty": 0.2}).settings.segment.certainty == 0.2


@pytest.mark.parametrize("is_tissue", [False, True])
def test_an_object_that_looks_like_the_rest_means_tissue_only_if_the_picture_is_covered(is_tissue):
    if is_tissue:
        tissue = cells()
        raw, labels = tissue.raw, tissue.labels * (tissue.labels % 5 == 0)
    else:
        # The one object is too faint to be seen, among bright ones.
        raw, labels = photo(DISCS * (DISCS > 9)), ONE_DISC
    pair = pair_of(raw, labels, sparse=True)
    assert len(np.unique(labels)) < 20
    assert Survey([pair], NO_MONITOR).facts().objects_fill
    assert Surveys([pair], (), NO_MONITOR).facts.objects_fill is is_tissue


def test_tissue_is_told_from_faint_objects_by_the_projects_own_general_model(tmp_path, monkeypatch):
    pair, copy = pair_of(photo(DISCS * (DISCS > 9)), ONE_DISC, sparse=True), tmp_path / "general.safetensors"
    general.load_general().save(copy)
    monkeypatch.setattr(general, "GENERAL_PATH", tmp_path / "missing.safetensors")
    assert Surveys([pair], (), NO_MONITOR).facts.objects_fill
    assert not Surveys([pair], (), NO_MONITOR, copy).facts.objects_fill
