"""The number of threads follows the load, on simulated machines."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import affseg
from affseg.network.devices import set_thread_cores
from affseg.training.threads import ThreadTuner
from affseg.training.trainer import Trainer

from helpers import cells

STEP_SECONDS = 0.08


def step_seconds(threads, free_cores):
    """A fifth of a step is serial. Threads without a core of their own hold up all the others."""
    crowding = 1 + 3 * max(threads - free_cores, 0)
    return STEP_SECONDS * (0.2 + 0.8 / threads) * crowding


def share_of_best_pace(tuner, cores, free_cores, seconds):
    rng, passed, steps = np.random.default_rng(0), 0.0, 0
    while passed < seconds:
        # One step in eight also makes batches.
        took = step_seconds(tuner.threads, free_cores) * rng.uniform(0.9, 1.1) * (2 if steps % 8 == 0 else 1)
        tuner.add_step(took)
        passed, steps = passed + took, steps + 1
    best = min(step_seconds(threads, free_cores) for threads in range(1, cores + 1)) * 9 / 8
    return steps * best / passed


@pytest.mark.parametrize("cores", [1, 2, 3, 8, 16])
def test_an_idle_machine_loses_little_to_trials(cores):
    assert share_of_best_pace(ThreadTuner(cores, lambda: False), cores, cores, 60) > 0.96


@pytest.mark.parametrize(("cores", "free_cores"), [(2, 1), (4, 1), (6, 3), (16, 4)])
def test_a_load_is_followed_as_it_comes_and_goes(cores, free_cores):
    tuner = ThreadTuner(cores, lambda: False)
    share_of_best_pace(tuner, cores, cores, 10)
    assert share_of_best_pace(tuner, cores, free_cores, 60) > 0.85
    share_of_best_pace(tuner, cores, cores, 35)
    assert share_of_best_pace(tuner, cores, cores, 30) > 0.95


def test_a_crowded_machine_is_never_given_a_second_thread_until_it_is_free():
    crowded = [True]
    tuner, used = ThreadTuner(4, lambda: crowded[0]), set()
    for _ in range(200):
        used.add(tuner.threads)
        tuner.add_step(0.2)
    assert used == {1}
    crowded[0] = False
    share_of_best_pace(tuner, 4, 4, 10)
    assert share_of_best_pace(tuner, 4, 4, 30) > 0.95


@pytest.mark.parametrize(("budget", "expected"), [({"seconds": 0.3}, {1}), ({"steps": 12}, {2})])
def test_only_a_number_of_steps_keeps_its_threads_and_the_caller_gets_them_back(
    tmp_path, monkeypatch, budget, expected
):
    used, step = set(), Trainer.step

    def noting(*args, **options):
        used.add(torch.get_num_threads())
        return step(*args, **options)

    monkeypatch.setattr(Trainer, "step", noting)
    monkeypatch.setattr(ThreadTuner, "threads", 1)
    specimen, before = cells(0, (64, 64)), torch.get_num_threads()
    small = {"network.width": 4, "network.depth": 2, "training.batch": 1}
    torch.set_num_threads(2)
    try:
        affseg.train(tmp_path, specimen.raw, specimen.labels, settings=small, device="cpu", **budget)
        assert (used, torch.get_num_threads()) == (expected, 2)
    finally:
        torch.set_num_threads(before)


def test_the_threads_of_one_job_are_not_those_of_the_next():
    def in_a_thread(*calls):
        with ThreadPoolExecutor(1) as pool:
            return [pool.submit(call).result() for call in calls][-1]

    usual = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        assert in_a_thread(lambda: set_thread_cores(3, 4), torch.get_num_threads) == 3
        assert in_a_thread(torch.get_num_threads) == 4
    finally:
        torch.set_num_threads(usual)
