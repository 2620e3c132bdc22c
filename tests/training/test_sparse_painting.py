"""Learning from a few painted objects, with everything else unknown."""

import numpy as np
import pytest
import torch
from training.builders import discs, pair_of, training_set_of

import affseg
from affseg.annotation.survey import Survey
from affseg.network.model import load_model
from affseg.progress import NO_MONITOR
from affseg.settings.choices import apply
from affseg.training.verdict import SelfCheck

from helpers import cells, photo, scattered

TRUTH = scattered(256, 45)
PAINTED = TRUTH * (TRUTH <= 10)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Trained without any marked background."""
    folder = tmp_path_factory.mktemp("sparse") / "project"
    settings = {"training.batch": 4}
    affseg.train(folder, photo(TRUTH), PAINTED, sparse=True, steps=100, start="none", settings=settings, device="cpu")
    return folder


def facts_of(raw, labels, mask=None):
    return Survey([pair_of(raw, labels, mask, sparse=True)], NO_MONITOR).facts()


def test_without_background_the_picture_tells_whether_objects_fill_it():
    assert not facts_of(photo(TRUTH), PAINTED).objects_fill
    assert facts_of(cells().raw, cells().labels * (cells().labels % 7 == 0)).objects_fill


def test_one_stroke_beside_large_objects_is_a_background():
    raw, labels = discs(spacing=128, radius=45)
    stroke = np.zeros(labels.shape, np.uint8)
    stroke[124:132, 100:150] = 1
    assert stroke.sum() < 0.02 * np.count_nonzero(labels)
    assert not facts_of(raw, labels, stroke).objects_fill


def test_planes_that_are_labelled_completely_are_not_sparse():
    assert facts_of(photo(TRUTH), PAINTED).sparse
    assert not facts_of(photo(TRUTH), TRUTH, np.ones_like(TRUTH)).sparse


def test_painted_objects_alone_give_objects_of_the_right_size_and_no_mosaic(project):
    truth = scattered(256, 30, seed=5)
    scores = affseg.evaluate(affseg.segment(project, photo(truth, 5)), truth)
    assert scores.ap[0.7] > 0.9
    assert scores.surface_distance < 1


def test_the_model_carries_the_size_and_certainty_of_the_painted_objects(project):
    settings = load_model(project, torch.device("cpu")).settings
    assert settings.typical.size == np.median(np.bincount(PAINTED.ravel())[1:])
    assert 0.5 < settings.segment.certainty < 1


def test_the_self_check_notices_when_the_painted_objects_are_not_found(project):
    model = load_model(project, torch.device("cpu"))
    training_set = training_set_of(pair_of(photo(TRUTH), PAINTED, sparse=True))[0]
    check = SelfCheck(model, training_set.sampler, training_set.facts, NO_MONITOR)
    good = check.compare_objects(model.settings)
    assert good.found_on_labels == pytest.approx(good.labelled, abs=2)
    assert good.size_ratio == pytest.approx(1, abs=0.25)
    assert check.compare_objects(apply(model.settings, {"segment.min_size": 5000})).found_on_labels == 0
