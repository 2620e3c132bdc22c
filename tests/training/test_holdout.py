import numpy as np
import pytest
from training.builders import discs, pair_of, training_set_of

from affseg.annotation.survey import Survey
from affseg.geometry import Box
from affseg.ops.codes import HIDDEN
from affseg.progress import NO_MONITOR
from affseg.settings.defaults import choose_settings
from affseg.store.project import HoldoutRecord
from affseg.training import validation
from affseg.training.sampler import held_boxes
from affseg.training.training_set import MIN_OBJECTS, Surveys, TrainingSet, extend_holdout

RAW, LABELS = discs((384, 384))
GRID = HoldoutRecord(cell=(64, 64))


def decided(labels, record=GRID, share=0.25, mask=None, accepted=()):
    pair = pair_of(RAW, labels, mask, sparse=True)
    pair.accepted = frozenset(accepted)
    return extend_holdout(record, Survey([pair], NO_MONITOR), share)


def held_ids(record):
    return {int(i) for _, _, box in held_boxes(record) for i in LABELS[box.slices].flat} - {0}


@pytest.mark.parametrize("share", [0.1, 0.25, 0.5])
def test_about_the_share_that_was_asked_for_is_held_back(share):
    assert len(held_ids(decided(LABELS, share=share))) / LABELS.max() == pytest.approx(share, abs=0.03)


def test_with_very_few_objects_all_are_trained_on():
    assert not decided(LABELS * (LABELS < MIN_OBJECTS)).held


def test_a_cell_with_only_the_edge_of_an_object_is_not_held_back():
    labels = np.zeros_like(LABELS)
    for number, (y, x) in enumerate(np.ndindex(6, 3), 1):
        labels[64 * y + 20 : 64 * y + 40, 128 * x + 44 : 128 * x + 66] = number
    assert {column % 2 for *_, column in decided(labels).held} == {0}


def test_objects_that_are_all_learned_from_are_not_said_to_be_too_few():
    surveys = Surveys([pair_of(RAW, LABELS)], (), NO_MONITOR)
    training_set = TrainingSet(surveys, choose_settings(surveys.facts, {}), decided(LABELS, share=0), (), NO_MONITOR)
    assert not training_set.validator.objects
    assert "all your objects are learned from" in training_set.why_unscored


def test_cells_keep_their_side_as_objects_are_painted_and_erased():
    record, order = GRID, np.random.default_rng(0).permutation(LABELS.max()) + 1
    for count in (3, 10, 20, 30, 60, 5, 144):
        before, record = record, decided(LABELS * np.isin(LABELS, order[:count]), record)
        assert set(before.held) <= set(record.held)
        assert set(before.trained) <= set(record.trained)
        assert not set(record.held) & set(record.trained)
    assert record.held


def test_brushing_background_everywhere_does_not_use_up_the_cells():
    record = decided(LABELS * (LABELS < 4), mask=LABELS == 0)
    assert decided(LABELS, record).held


def test_cells_with_accepted_predictions_are_not_held_back():
    accepted = set(range(1, 144, 5))
    held = held_ids(decided(LABELS, accepted=accepted))
    assert held
    assert not held & accepted
    assert not decided(LABELS, accepted=range(10, 145)).held


def test_predictions_accepted_in_a_held_back_cell_are_not_scored():
    pair = pair_of(RAW, LABELS, sparse=True)
    everything, later = training_set_of(pair)[0], training_set_of(pair)[0]
    objects = everything.validator.objects
    pair.accepted = frozenset([min(held_ids(later.held_back))])
    assert later.validator.objects == objects - 1


def test_what_was_once_learned_is_never_held_back():
    learned = decided(LABELS, decided(LABELS), share=0)
    assert not learned.held
    assert not decided(LABELS, learned).held


def test_held_back_cells_enter_no_loss_and_nothing_else_is_scored():
    training_set, _ = training_set_of(pair_of(RAW, LABELS))
    is_held = np.zeros(LABELS.shape, bool)
    for _, _, box in training_set.held_boxes:
        is_held[box.slices] = True
    codes = training_set.cache.read(0, 0, Box.of_shape(LABELS.shape))[1]
    np.testing.assert_array_equal(codes == HIDDEN, is_held)
    assert training_set.validator.objects == len(held_ids(training_set.held_back)) > 0
    assert all(is_held[piece.box.slices][piece.truth != HIDDEN].all() for piece in training_set.validator.pieces)


def test_only_a_part_of_a_very_large_cell_is_scored_on(monkeypatch):
    monkeypatch.setattr(validation, "MAX_VOXELS", 20_000)
    monkeypatch.setitem(validation._PIECE, 2, (96, 96))
    training_set, _ = training_set_of(pair_of(RAW, LABELS))
    cache, cell = training_set.cache, Box.of_shape(LABELS.shape)
    pieces = validation.held_back_pieces(cache.pairs, cache.raws, [(0, 0, cell)], training_set.facts)
    assert 10_000 < sum(piece.box.size for piece in pieces) < 30_000
