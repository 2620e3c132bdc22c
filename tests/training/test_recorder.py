import math

import numpy as np

from affseg.store.curves import CurvePoint, read_curves
from affseg.store.project import Project
from affseg.training.recorder import Recorder, thinned


def points(last, every):
    """Each tenth loss is followed by scores."""
    for count, step in enumerate(range(every, last + 1, every), 1):
        yield CurvePoint(step, step / 8, 0.5, 0.25)
        if count % 10 == 0:
            yield CurvePoint(step, step / 8, 0.5, 0.25, 0.75, 1.5)


def steps_of(curve, *, scored):
    return [point.step for point in curve if math.isnan(point.voi) != scored]


def test_the_recorded_curves_keep_their_start_and_end_and_stay_short(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    recorder = Recorder(project := Project(tmp_path), 0)
    for point in points(500_000, 10):
        recorder.add(point)
    recorder.close()
    curve = read_curves(project.curves_path)
    losses, scores = steps_of(curve, scored=False), steps_of(curve, scored=True)
    assert (losses[:100], losses[-1], scores[-1]) == (list(range(10, 1001, 10)), 500_000, 500_000)
    assert [point.step for point in curve] == sorted(losses + scores)
    assert len(curve) < 2200
    assert (np.diff(losses) <= np.maximum(0.01 * np.array(losses[1:]), 10)).all()


def test_a_curve_that_is_thinned_as_it_grows_ends_at_its_newest_points():
    curve = []
    for point in points(600, 1):
        curve = thinned([*curve, point])
        assert curve[-1] is point
    # From 201 steps on a gap of one step is too small, and from 401 on a gap of two.
    assert steps_of(curve, scored=False) == [*range(1, 201), *range(202, 401, 2), *range(403, 600, 3), 600]
    assert steps_of(curve, scored=True) == list(range(10, 601, 10))
