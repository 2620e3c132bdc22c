"""The process ends without warning: killed at random moments, and at each change that it makes to the disk."""

import multiprocessing
import random
import shutil
import sys
import time

import numpy as np
import pytest
from faults.disk import crash_states
from faults.user import IS_LONG, OUTPUTS, User, brush_until_killed, deleted_in, saved_in, work_until_killed
from headless import HeadlessUser

import affseg
from affseg.errors import InputError
from affseg.store.project import is_project

SHARE = 1 if IS_LONG else 0.25


def processes():
    """Where it is safe, all start from one that has loaded torch."""
    if not (IS_LONG and sys.platform == "linux"):
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["affseg.pipelines.train", "torch.utils.tensorboard"])
    return context


def kill_at_work(lab, seed):
    """All that the process had told, by kind, as (value, seconds before it was killed)."""
    context, told = processes(), []
    ours, theirs = context.Pipe(duplex=False)
    worker = context.Process(target=work_until_killed, args=(lab, seed, theirs))
    worker.start()
    theirs.close()
    try:
        told.append(ours.recv())
        due = time.time() + random.Random(seed).uniform(0, 5 if IS_LONG else 1)
        while time.time() < due:
            told += [ours.recv()] if ours.poll(0.001) else []
        with pytest.raises(InputError, match="open in another window"):
            User(lab)
    finally:
        worker.kill()
        killed = time.time()
        worker.join()
    with ours, pytest.raises((EOFError, OSError)):  # noqa: PT012
        while True:
            told.append(ours.recv())
    return {what: [(value, killed - at) for kind, value, at in told if kind == what] for what, _, _ in told}


@pytest.mark.timeout(0 if IS_LONG else 240)
def test_a_project_that_is_killed_at_work_opens_and_goes_on(lab):
    held = dict.fromkeys(("corrections", *OUTPUTS), 1) | {"checkpoint": 200}
    strokes = {1}
    for seed in range(50 if IS_LONG else 1):
        told = kill_at_work(lab, seed)
        assert "failed" not in told
        last = held | {what: values[-1][0] for what, values in told.items()}
        with User(lab) as user:
            assert user.strokes() >= strokes
            strokes = user.strokes()
            user.open_result()
            held = {"corrections": user.deleted(), **{name: saved_in(lab, name) for name in OUTPUTS}}
            for what, deleted in held.items():
                assert deleted in (last[what], last.get(f"{what} begun"))
            held["checkpoint"] = user.trains_on_from()
            assert held["checkpoint"] >= last["checkpoint"]
        if IS_LONG:
            lost = max((age for label, age in told.get("stroke", ()) if label not in strokes), default=0)
            print(f"kill {seed}: the oldest stroke that was lost had an age of {lost:.2f} s")
            assert lost < 2


def test_a_kill_loses_only_the_last_gestures(lab):
    context = processes()
    ours, theirs = context.Pipe(duplex=False)
    worker = context.Process(target=brush_until_killed, args=(lab, theirs))
    worker.start()
    theirs.close()
    with ours:
        try:
            dabs = [ours.recv() for _ in range(30)]
        finally:
            worker.kill()
            killed = time.time()
            worker.join()
    with HeadlessUser(lab / "brushed") as user:
        ids = user.session.data.paintings[0].ids[...]
    is_kept = [bool(ids[pixel]) for pixel, _ in dabs]
    assert is_kept[0]
    assert is_kept == sorted(is_kept, reverse=True)
    if IS_LONG:
        lost = max((killed - at for pixel, at in dabs if not ids[pixel]), default=0)
        print(f"the oldest gesture that was lost had an age of {lost:.2f} s")
        assert lost < 2


def test_every_moment_of_painting_correcting_and_saving_leaves_the_old_or_the_new(lab, tmp_path):
    done = {"strokes": {1}, "corrections": 1, **dict.fromkeys(OUTPUTS, 1)}
    with User(lab) as user:
        user.open_result()
        with crash_states(lab, tmp_path / "states", note=lambda: dict(done)) as states:
            strokes = {user.stroke() for _ in range(5)}
            user.session.data.autosave.flush()
            done["strokes"] = done["strokes"] | strokes
            for what, action in (("corrections", user.correct), *((name, user.save) for name in OUTPUTS)):
                assert action(2 if what == "corrections" else what) is None
                done[what] = 2
    assert len(states) > 8
    for state, then in states:
        with User(state) as user:
            assert user.strokes() >= then["strokes"]
            user.open_result()
            assert user.deleted() in (then["corrections"], 2)
            assert all(saved_in(state, name) in (then[name], 2) for name in OUTPUTS)


def test_every_moment_of_training_leaves_a_project_that_trains_on(lab, tmp_path):
    with User(lab) as user, crash_states(lab, tmp_path / "states", share=SHARE) as states:
        user.session.training.control.snapshot()
        assert user.train(2) is None
    assert states
    for state, _ in states:
        with User(state) as user:
            user.wait(lambda: user.session.model.is_ready)
            assert user.trains_on_from() in (200, 202)


def test_every_moment_of_segmenting_is_gone_on_from(lab, tmp_path):
    shutil.rmtree(lab / "project" / "results")
    with User(lab) as user, crash_states(lab, tmp_path / "states", share=SHARE / (2 - IS_LONG)) as states:
        assert user.segment() is None
    assert states
    for state, _ in states:
        with User(state) as user:
            assert user.segment() is None
            assert user.deleted() == 0


def test_every_moment_of_replacing_an_output_leaves_a_whole_one_and_a_job_that_can_be_finished(lab, tmp_path):
    def segment(folder):
        return affseg.segment(lab / "project", lab / "raw.zarr", folder / "saved.zarr", overwrite=True, device="cpu")

    out = tmp_path / "out"
    shutil.copytree(lab, out, ignore=shutil.ignore_patterns("project", "raw.zarr"))
    with crash_states(out, tmp_path / "states", share=SHARE) as states:
        expected = segment(out).read()
    assert deleted_in(expected, lab) == 0
    assert states
    for state, _ in states:
        assert saved_in(shutil.copytree(state, state.with_suffix(".read")), "saved.zarr") in (0, 1)
        assert np.array_equal(segment(state).read(), expected)
        assert not list(state.glob("saved.zarr?*"))


@pytest.mark.parametrize("exists", [False, True])
def test_a_copy_is_a_project_only_when_it_is_whole(lab, tmp_path, exists):
    (place := tmp_path / "place").mkdir()
    if exists:
        (place / "copy" / ".git").mkdir(parents=True)
    with User(lab) as user, crash_states(place, tmp_path / "states") as states:
        assert user.save_as(place / "copy") is None
    whole = {path.relative_to(lab / "project") for path in (lab / "project").rglob("*")}
    projects = [state / "copy" for state, _ in states if is_project(state / "copy")]
    assert projects
    assert all((project / part).exists() for project in projects for part in whole)
    assert (place / "copy" / ".git").exists() == exists
