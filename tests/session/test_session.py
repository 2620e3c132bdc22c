import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from affseg.errors import InputError
from affseg.geometry import Box
from affseg.pipelines.datatypes import View
from affseg.pipelines.devices import leave_a_core
from affseg.session.jobs import Ended, Jobs
from affseg.session.preview import Allowance
from affseg.session.session import Session
from affseg.store.opening import as_image


def drained(jobs, *kinds):
    events = []
    while any(map(jobs.is_running, kinds)):
        events += jobs.poll()
        time.sleep(0.01)
    return events


def test_nothing_more_is_heard_of_a_job_that_was_replaced():
    jobs, go = Jobs(), threading.Event()
    jobs.start("work", lambda monitor: (go.wait(), monitor.notice("stale")))
    jobs.start("work", lambda monitor: monitor.notice("fresh"), after="work")
    go.set()
    (_, notice), (_, ended) = drained(jobs, "work")
    assert (notice.text, ended) == ("fresh", Ended())
    jobs.close()


def test_a_job_waits_for_the_one_that_it_comes_after():
    jobs, order = Jobs(), []
    jobs.start("first", lambda _: (time.sleep(0.1), order.append("first")))
    jobs.start("second", lambda _: order.append("second"), after="first")
    jobs.close()
    assert order == ["first", "second"]


@pytest.mark.parametrize(("error", "said"), [(InputError("Do this."), "Do this."), (KeyError("x"), "report it")])
def test_a_failure_ends_its_job_with_a_sentence(error, said):
    def fail(monitor):
        raise error

    jobs = Jobs()
    jobs.start("work", fail)
    ((_, ended),) = drained(jobs, "work")
    assert said in ended.error
    jobs.close()


@pytest.mark.parametrize("cost", [0.05, 0.4, 3.0])
@pytest.mark.parametrize("is_panning", [False, True])
def test_the_preview_takes_at_most_a_quarter_of_the_time(cost, is_panning):
    allowance, now = Allowance(), 0.0
    while now < 120:
        if allowance.covers_refresh(now) or (is_panning and allowance.covers_move(now)):
            allowance.charge(now, now + cost)
            now += cost
        now += 0.02
    assert 0.05 < allowance.seconds_taken / now <= 0.25


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        (Box((5, 0, 0), (6, 1000, 50)), Box((5, 450, 0), (6, 550, 50))),
        (Box((0, 0, 0), (40, 1000, 1000)), Box((16, 450, 450), (24, 550, 550))),
        (Box((0, 7, 0), (40, 8, 1000)), Box((0, 7, 450), (40, 8, 550))),
    ],
)
def test_a_large_view_is_bounded_to_its_middle(box, expected):
    image = as_image(np.broadcast_to(np.uint8(0), (40, 1000, 1000)))
    assert View(image, 0, box).bounded(100, planes=8).box == expected


def test_a_workbench_that_is_not_used_writes_nothing(data_directory):
    session = Session()
    session.choose({"network.width": 4})
    session.close()
    assert not data_directory.exists()


def test_a_script_that_forgets_to_close_still_ends(tmp_path):
    script = "import sys, pathlib, affseg.session.session as w; w.Session(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", script, tmp_path / "project"], check=True, timeout=120)


def test_leaving_a_core_to_the_window_changes_no_other_thread():
    def in_a_thread(*calls):
        with ThreadPoolExecutor(1) as pool:
            return [pool.submit(call).result() for call in calls][-1]

    usual = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        assert in_a_thread(leave_a_core, torch.get_num_threads) == 3
        assert in_a_thread(torch.get_num_threads) == 4
    finally:
        torch.set_num_threads(usual)
