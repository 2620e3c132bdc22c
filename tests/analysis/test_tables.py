import numpy as np
import pandas as pd
from fake_results import ball, fake_result, read_all

from affseg.analysis.correcting import edits
from affseg.analysis.correcting.corrections import Corrections
from affseg.analysis.measuring.measurements import Measurements
from affseg.analysis.measuring.tables import tabulate
from affseg.blockwise import plan
from affseg.geometry import Box
from affseg.progress import NO_MONITOR
from affseg.store.opening import as_image, as_labels

SQUARES = np.kron(np.arange(1, 17).reshape(4, 4), np.ones((10, 10), int))


def test_the_table_follows_edits_and_undo_and_reads_only_what_was_painted(monkeypatch):
    monkeypatch.setattr(plan, "BLOCK", {2: (8, 8)})
    images, corrections = {"raw": as_image(np.arange(1600).reshape(40, 40))}, Corrections(fake_result(SQUARES))
    table, read, sum_up = tabulate(corrections.current, images, NO_MONITOR), [], Measurements._sum_up
    monkeypatch.setattr(Measurements, "_sum_up", lambda self, block: read.append(block) or sum_up(self, block))
    stroke = ball((5, 5), (2, 2), 2), Box((18, 18), (23, 23)), 0
    steps = [
        (lambda: corrections.apply(edits.merge(corrections.current, [1, 2, 6])), 0),
        (lambda: corrections.apply(edits.paint(corrections.current, None, *stroke)), 1),
        (lambda: corrections.apply(edits.delete(corrections.current, [16])), 0),
        (corrections.undo, 0),
        (corrections.undo, 1),
    ]
    for step, blocks in steps:
        step()
        read.clear()
        table = tabulate(corrections.current, images, NO_MONITOR, table)
        assert len(read) == blocks
        afresh = tabulate(as_labels(read_all(corrections.current)), images, NO_MONITOR).rows
        pd.testing.assert_frame_equal(table.rows.drop(columns="confidence"), afresh)


def test_an_object_that_the_network_would_rather_split_has_the_least_confidence():
    corrected = Corrections(fake_result(SQUARES, [0, 1, *range(1, 16)])).current
    confidence = tabulate(corrected, {}, NO_MONITOR).rows.set_index("id")["confidence"]
    assert confidence[1] < confidence.drop(1).min() <= 1


def test_more_columns_are_joined_by_sample_and_id():
    table = tabulate(as_labels(SQUARES[:10]), {}, NO_MONITOR)
    joined = table.joined(pd.DataFrame({"sample": [0, 0, 1], "id": [3, 99, 1], "class": ["a", "b", "c"]}))
    assert joined.rows["class"].fillna("").tolist() == ["", "", "a", ""]
    assert (joined.find(0, 3), joined.find(0, 99), joined.box(2)) == (2, None, Box((0, 20), (10, 30)))
