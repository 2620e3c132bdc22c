"""Two windows, or a window and a trainer, on one project. A second process is refused in `test_crashes`."""

import threading

import pytest
from faults.disk import full
from faults.user import User

import affseg
from affseg.errors import InputError
from affseg.pipelines.datatypes import TrainingData
from affseg.pipelines.pictures import open_pictures
from affseg.pipelines.project import record_data
from affseg.progress import NO_MONITOR
from affseg.session.session import Session
from affseg.store.project import Project

from helpers import cells


def test_a_second_window_is_refused_and_leaves_the_first_its_claim(lab):
    with User(lab) as first:
        for _ in range(2):
            with pytest.raises(InputError, match="open in another window"):
                User(lab)
        label = first.stroke()
    with User(lab) as second:
        assert second.strokes() == {1, label}


def test_a_window_that_could_not_claim_the_project_writes_nothing_once_another_has(lab):
    with full(lab):
        late = User(lab)
    with User(lab) as owner, late:
        late.stroke()
        late.wait(lambda: any("open in another window" in text for text in late.notices))
        late.session.close()
        assert owner.strokes() == {1}


def test_windows_that_start_together_have_projects_of_their_own():
    sessions = [Session(), Session()]
    for session in sessions:
        session.close()
    assert sessions[0].project.folder != sessions[1].project.folder


def test_changes_to_the_manifest_from_two_sides_are_all_kept(tmp_path):
    def name_images(side):
        project = Project(tmp_path)
        for number in range(15):
            project.name_images({f"{side} {number}": "name"})

    Project(tmp_path).update()
    threads = [threading.Thread(target=name_images, args=(side,)) for side in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(Project(tmp_path).manifest.names) == 30


def test_a_trainer_keeps_a_painting_that_was_begun_after_it_had_read_the_project(lab):
    _, learned = open_pictures(project := Project(lab / "project"))
    with User(lab) as user:
        assert user.annotate() is None
    record_data(project, TrainingData([picture.pair for picture in learned]), NO_MONITOR)
    with User(lab) as user:
        assert len(user.session.data.paintings) == 2


def test_training_on_other_arrays_leaves_a_window_the_copies_that_it_shows(lab):
    with User(lab) as user:
        affseg.train(lab / "project", cells(2).raw, cells(2).labels, steps=1, device="cpu")
        assert (user.session.data.training[0].labels.read() == cells().labels).all()
