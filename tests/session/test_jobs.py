import threading
import time

import pytest
from headless import EventLog

from affseg.errors import InputError
from affseg.progress import Notice
from affseg.session.jobs import Ended, Job, JobQueue, Policy


@pytest.fixture
def jobs():
    queue = JobQueue()
    yield queue
    queue.close()
    queue.join()


def drain(jobs):
    while any(job.is_running for job in jobs.jobs):
        jobs.poll()
        time.sleep(0.002)


def test_nothing_more_is_heard_of_work_that_was_replaced(jobs):
    job, log, go = Job(jobs, "work"), EventLog(jobs), threading.Event()
    job.start(lambda monitor: (go.wait(), monitor.notice("stale")))
    job.start(lambda monitor: monitor.notice("fresh"), after=job)
    go.set()
    drain(jobs)
    assert log.entries == [(job, Notice("fresh")), (job, Ended())]


@pytest.mark.parametrize(
    ("policy", "expected"), [(Policy.REPLACE, [3]), (Policy.COALESCE, [0, 3]), (Policy.QUEUE, [0, 1, 2, 3])]
)
def test_the_policy_decides_which_work_gives_a_result(jobs, policy, expected):
    results = []
    job = Job(jobs, "work", results.append, policy=policy)
    for number in range(4):
        job.start(lambda _, number=number: number)
    drain(jobs)
    assert results == expected


def test_scheduled_work_is_made_from_the_state_at_its_turn(jobs):
    results = [1]
    job = Job(jobs, "work", results.append, policy=Policy.QUEUE)

    def doubling():
        latest = results[-1]
        return lambda _: 2 * latest

    for prepare in (doubling, lambda: None, doubling):
        job.schedule(prepare)
    drain(jobs)
    assert results == [1, 2, 4]


@pytest.mark.parametrize(("policy", "expected"), [(Policy.COALESCE, [True]), (Policy.QUEUE, [True, False])])
def test_cancelling_spares_only_queued_work(jobs, policy, expected):
    def until_cancelled(monitor):
        while True:
            monitor.check()

    job, log = Job(jobs, "work", policy=policy), EventLog(jobs)
    job.start(until_cancelled)
    job.start(lambda _: None)
    job.cancel()
    drain(jobs)
    assert [event.cancelled for event in log.of(Ended)] == expected


def test_a_job_waits_for_the_one_that_it_comes_after(jobs):
    first, second, order = Job(jobs, "first"), Job(jobs, "second"), []
    first.start(lambda _: (time.sleep(0.1), order.append("first")))
    second.start(lambda _: order.append("second"), after=first)
    jobs.close()
    jobs.join()
    assert order == ["first", "second"]


def test_nothing_starts_once_the_queue_is_closed(jobs):
    job = Job(jobs, "work")
    jobs.close()
    job.start(lambda _: None)
    assert (job.is_running, job.threads) == (False, [])


@pytest.mark.parametrize(("error", "said"), [(InputError("Do this."), "Do this."), (KeyError("x"), "report it")])
def test_a_failure_ends_its_job_with_a_sentence(jobs, error, said):
    def fail(monitor):
        raise error

    log = EventLog(jobs)
    Job(jobs, "work").start(fail)
    drain(jobs)
    (ended,) = log.of(Ended)
    assert said in ended.error
    assert ended.exception is error
