import shutil
import subprocess
import sys

import numpy as np
import pytest
from headless import HeadlessUser
from training.builders import dense

from affseg.geometry import Box
from affseg.pipelines.datatypes import View
from affseg.session.preview import Throttle
from affseg.session.session import Session
from affseg.store.opening import as_image
from affseg.store.project import Project

from helpers import TINY


@pytest.mark.parametrize("cost", [0.05, 0.4, 3.0])
@pytest.mark.parametrize("is_panning", [False, True])
def test_the_preview_takes_at_most_a_quarter_of_the_time(cost, is_panning):
    throttle, now = Throttle(), 0.0
    while now < 120:
        throttle.hurry(now)
        if throttle.allows_refresh(now) or (is_panning and throttle.allows_move(now)):
            throttle.charge(now, now + cost)
            now += cost
        now += 0.02
    assert 0.05 < throttle.seconds_taken / now <= 0.25


def test_refreshes_grow_rare_until_the_labels_change():
    throttle, times = Throttle(), []
    for now in np.arange(0, 70, 0.1).round(1):
        if now == 60:
            throttle.hurry(now)
        if throttle.allows_refresh(now):
            throttle.charge(now, now + 0.05)
            times.append(now)
    first, late, after_edit = (np.count_nonzero(np.digitize(times, [start, start + 5]) == 1) for start in (0, 50, 60))
    assert min(first, after_edit) >= 5
    assert late == 1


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


def test_a_session_that_is_not_used_writes_nothing(data_directory):
    session = Session()
    session.settings.choose({"network.width": 4})
    session.close()
    assert not data_directory.exists()


def test_a_script_that_forgets_to_close_still_ends(tmp_path):
    script = "import sys, pathlib, affseg.session.session as w; w.Session(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", script, tmp_path / "project"], check=True, timeout=120)


def test_choices_that_were_made_before_the_project_existed_are_stored_with_it():
    with HeadlessUser(None) as user:
        user.session.settings.choose({"segment.threshold": 0.3})
        user.session.project.update()
    assert Project(user.session.project.folder).manifest.choices == {"segment.threshold": 0.3}


@pytest.mark.parametrize(("command", "resumes"), [("resume", True), ("stop", False), ("pause", False)])
def test_only_a_training_that_was_taking_steps_resumes_after_a_painting_is_added(tmp_path, command, resumes):
    with HeadlessUser(tmp_path / "project") as user:
        session, pair = user.session, dense()
        user.show(pair.raw, pair.labels)
        session.settings.choose(TINY)
        session.training.start()
        control = session.training.control
        getattr(control, command)()
        for _ in range(2):
            user.gestures.start_labelling()
        user.wait(lambda: session.training.control is not control or not session.training.is_running)
        assert (len(session.data.training), session.training.is_running) == (1, resumes)
        assert len(list(session.project.annotations.glob("*.zarr"))) == 1


def test_a_threshold_that_is_reset_during_a_run_is_reset_in_its_result(trained, tmp_path):
    with HeadlessUser(shutil.copytree(trained, tmp_path / "project")) as user:
        session = user.session
        user.finish(session.model.load_job)
        session.settings.choose({"segment.threshold": 0.97})
        session.results.segment(session.data.training[0].raw)
        session.settings.choose({})
        user.finish(session.results.segment_job)
        user.wait(lambda: not session.results.agglomerate_job.is_running)
        assert session.results.current.settings.segment.threshold == session.model.trained.segment.threshold
