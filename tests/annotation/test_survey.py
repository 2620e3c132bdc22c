import numpy as np
import pytest
from training.builders import dense, discs, pair_of

from affseg.annotation import survey
from affseg.annotation.survey import Survey
from affseg.errors import InputError
from affseg.progress import NO_MONITOR, Monitor, Notice

from helpers import nuclei


def facts_of(*arguments, **options):
    return Survey([pair_of(*arguments, **options)], NO_MONITOR).facts()


def test_objects_are_counted_once_and_measured_across_blocks():
    facts = facts_of(*discs((120, 1200), spacing=40, radius=15))
    assert (facts.objects, facts.objects_fill) == (90, False)
    assert facts.object_size == pytest.approx((30, 30), rel=0.05)
    assert facts.small_object == pytest.approx(np.pi * 15**2, rel=0.02)


def test_one_id_for_all_objects_does_not_pass_for_one_huge_object():
    raw, labels = discs()
    assert facts_of(raw, labels > 0).small_object < 2 * (labels == 1).sum()


def test_objects_fill_the_image_unless_some_background_is_known_or_seen():
    raw, labels = discs()
    assert Survey([dense()], NO_MONITOR).facts().objects_fill
    assert not facts_of(raw, labels, sparse=True).objects_fill
    assert not facts_of(raw, labels, np.indices(raw.shape)[0] < 40, sparse=True).objects_fill


@pytest.mark.parametrize("plane", [0, 3, 7, 8])
def test_labels_on_one_plane_are_told_wherever_it_lies(plane):
    labels = np.zeros((9, 64, 64), np.uint32)
    labels[plane] = discs((64, 64))[1]
    assert facts_of(np.zeros(labels.shape), labels, sparse=True).single_planes


def test_objects_that_span_planes_are_not_single_planes():
    assert not Survey([dense(nuclei())], NO_MONITOR).facts().single_planes


def test_empty_labels_are_refused_with_the_reason():
    raw, labels = discs()
    with pytest.raises(InputError, match="are empty: there is no object\\. Paint"):
        facts_of(raw, labels * 0)
    with pytest.raises(InputError, match="no object inside the mask"):
        facts_of(raw, labels, labels == 0)


def test_of_very_large_labels_a_part_is_read_and_the_user_is_told(monkeypatch):
    monkeypatch.setattr(survey, "MAX_BLOCKS", 2)
    events = []
    assert len(Survey([pair_of(*discs((512, 2048)))], Monitor(events.append)).blocks) == 2
    assert Notice("The labels are very large, so a random 50.0% of them is used.") in events
