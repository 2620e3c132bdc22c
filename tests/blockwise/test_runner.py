import threading

import numpy as np
import pytest

from affseg.blockwise.ledger import Ledger
from affseg.blockwise.plan import BlockPlan
from affseg.blockwise.runner import SerialRunner, ThreadRunner
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.progress import NO_MONITOR, Cancelled, CancelToken, Monitor
from affseg.text import format_bytes, format_duration


def test_the_blocks_of_a_plan_cover_each_voxel_once():
    plan, covered = BlockPlan((7, 20, 9), 2, (3, 8, 9)), np.zeros((2, 7, 20, 9), int)
    for number, block in enumerate(plan):
        covered[block.sample, *block.box.slices] += 1
        assert block == plan[number]
    assert (covered == 1).all()
    assert len(BlockPlan((10_000,) * 3)) == 313 * 40 * 40


def test_only_the_blocks_that_meet_a_box_are_chosen():
    plan, box = BlockPlan((50, 50), 3, (10, 20)), Box((-5, 19), (11, 21))
    expected = [block for block in plan if block.sample > 0 and (block.box & box).size]
    assert plan.meeting([(range(1, 3), box), (range(1), Box((60, 0), (70, 9)))]) == expected


@pytest.mark.parametrize("runner", [ThreadRunner(3), SerialRunner()])
def test_every_item_gets_its_result_and_few_are_under_way(runner):
    begun, events, results = [], [], {}

    def square(number):
        begun.append(number)
        return number**2

    for number, result in runner.map(square, range(50), Monitor(events.append), "Squaring", done=10):
        assert len(begun) <= len(results) + 2 * runner.width
        results[number] = result
    assert results == {number: number**2 for number in range(50)}
    assert [(event.done, event.total) for event in events] == [(done, 60) for done in range(10, 61)]
    assert events[0].seconds_left is None
    assert events[-1].seconds_left == 0


def test_a_failure_or_a_cancel_ends_the_work_and_its_threads():
    token, before = CancelToken(), threading.active_count()
    with pytest.raises(ZeroDivisionError):
        list(ThreadRunner(2).map(lambda number: 1 / (number - 5), range(10**9), NO_MONITOR, ""))
    with pytest.raises(Cancelled):
        list(ThreadRunner(2).map(lambda _: token.cancel(), range(10**9), Monitor(token=token), ""))
    assert threading.active_count() == before


def test_a_ledger_does_only_what_no_earlier_run_finished(tmp_path):
    blocks, done, heard = list(BlockPlan((9, 1), block=(1, 1))), [], []
    Ledger(tmp_path).enter(4, {"value": np.array([-1])})

    def task(block):
        done.append(block.number)
        return {"value": np.array([block.number])}

    Ledger(tmp_path).complete(task, blocks, ThreadRunner(2), NO_MONITOR, "", heard.append)
    assert sorted(done) == [0, 1, 2, 3, 5, 6, 7, 8]
    assert sorted(heard) == blocks
    assert [Ledger(tmp_path).read(n, "value")["value"].item() for n in (3, 4)] == [3, -1]


def test_entries_since_the_input_was_last_confirmed_are_taken_back(tmp_path, monkeypatch):
    monkeypatch.setattr("affseg.blockwise.ledger._CONFIRMING_SHARE", float("inf"))
    ledger, heard = Ledger(tmp_path), []

    def confirm():
        if len(heard) == 3:
            raise InputError("It has gone.")

    with pytest.raises(InputError):
        ledger.complete(
            lambda _: {}, list(BlockPlan((9, 1), block=(1, 1))), SerialRunner(), NO_MONITOR, "", heard.append, confirm
        )
    assert ledger.finished() == {block.number for block in heard}


def test_times_and_sizes_are_told_in_a_fitting_unit():
    assert list(map(format_duration, (0.2, 75, 720, 9000, 4e5))) == ["1 s", "75 s", "12 min", "2.5 h", "4.6 days"]
    assert list(map(format_bytes, (300, 1.24e9, 5.6e7, 3e13))) == ["0.3 kB", "1.2 GB", "56 MB", "30 TB"]
