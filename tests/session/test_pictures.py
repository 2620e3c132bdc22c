"""The list of pictures, and gestures on them, without a window."""

import shutil

import numpy as np
import pytest
from headless import HeadlessUser

import affseg
from affseg.analysis.correcting.gestures import Stroke
from affseg.errors import InputError
from affseg.pipelines.pictures import open_pictures, pair_up
from affseg.session import training
from affseg.store.opening import as_image, as_labels
from affseg.store.project import Project, Role, is_project
from affseg.training.events import Finished, LabelsRead

from helpers import TINY, cells, write_zarr

DAB = Stroke(0, ((50, 50),), (6, 6))


def listed(user):
    return [(picture.name, picture.role, picture.condition) for picture in user.session.data.pictures]


@pytest.mark.parametrize(
    ("images", "labels", "expected"),
    [
        (["train/raw", "val/raw"], ["val/labels", "train/labels"], ["train/labels", "val/labels"]),
        (["a", "b", "c"], ["c_masks", "a_masks"], ["a_masks", None, "c_masks"]),
        (["train/raw", "val/raw"], ["val/labels"], [None, "val/labels"]),
        (["a", "b"], ["drawn"], [None, None]),
        (["cells"], ["labels/nuclei"], ["labels/nuclei"]),
    ],
)
def test_labels_pair_by_group_or_name_and_never_by_chance(images, labels, expected):
    assert list(map(pair_up(images, labels).get, images)) == expected


def test_roles_conditions_and_unused_labels_are_stored_and_looking_changes_nothing(tmp_path):
    with HeadlessUser(tmp_path / "project") as user:
        data = user.session.data
        for seed, name in enumerate(("train/raw", "val/raw", "test/raw")):
            raw = as_image(write_zarr(tmp_path / f"{seed}.zarr", cells(seed).raw))
            user.show(raw, as_labels(cells(seed).labels), name=name)
        user.show(as_image(write_zarr(tmp_path / "plain.zarr", cells().raw)), name="=plain")
        data.set_condition(data.pictures[3:], " drug ")
        pairs = data.pairs
        for picture in data.pictures:
            data.show(picture)
        assert data.pairs == pairs
        before = listed(user)
    assert [role for _, role, _ in before] == [Role.LEARN, Role.SCORE, Role.SEGMENT, Role.SEGMENT]
    shutil.rmtree(tmp_path / "plain.zarr")
    with HeadlessUser(shutil.move(tmp_path / "project", tmp_path / "moved")) as user:
        data = user.session.data
        assert listed(user) == before
        assert [len(pairs) for pairs in (data.training, data.validation)] == [1, 1]
        np.testing.assert_array_equal(data.pictures[2].pair.labels.read(), cells(2).labels)
        with pytest.raises(InputError, match=r"plain\.zarr"):
            data.show(data.pictures[3])


def test_a_painting_that_is_not_learned_from_is_kept_also_by_the_command_line(tmp_path):
    with HeadlessUser(project := tmp_path / "project") as user:
        picture = user.show(as_image(cells().raw))
        user.gestures.brush(DAB)
        user.settle()
        with pytest.raises(InputError, match="exist nowhere else"):
            user.session.data.remove([picture])
        user.session.data.set_role([picture], Role.SEGMENT)
        assert user.session.data.training == []
    affseg.train(project, cells(1).raw, cells(1).labels, steps=1, settings=TINY, device="cpu")
    (painted, given), learned = open_pictures(Project(project))
    assert (painted.role, painted.painting.ids[50, 50], learned) == (Role.SEGMENT, 1, [given])
    np.testing.assert_array_equal(painted.image.read()[0], cells().raw)


def test_a_gesture_reaches_the_disk_by_itself_and_its_undoing_leaves_nothing_to_learn(tmp_path):
    def on_disk():
        if not is_project(tmp_path / "project"):
            return None
        return [picture.painting.ids[50, 50] for picture in open_pictures(Project(tmp_path / "project"))[1]]

    with HeadlessUser(tmp_path / "project") as user:
        picture = user.show(as_image(cells().raw))
        user.gestures.brush(DAB)
        user.wait(lambda: on_disk() == [1])
        user.gestures.undo()
        user.settle(lambda: not user.session.data.training)
        assert picture.role is Role.SEGMENT
        user.wait(lambda: on_disk() == [])


def test_a_gesture_starts_training_which_takes_in_another_picture_and_then_rests(tmp_path, monkeypatch):
    with HeadlessUser(tmp_path / "project") as user:
        user.session.settings.choose(TINY)
        user.gestures.set_starts_training(True)
        for count in (1, 2):
            user.show(as_image(cells(count).raw))
            user.gestures.brush(DAB)
            user.wait(lambda count=count: [event.objects for event in user.log.of(LabelsRead)][-1:] == [count])
        monkeypatch.setattr(training, "_IDLE_SECONDS", 0)
        user.gestures.brush(Stroke(0, ((90, 90),), (6, 6)))
        user.wait(lambda: user.log.of(Finished) and not user.session.training.is_running)
        assert (user.log.errors, user.session.model.is_ready) == ([], True)


def test_a_result_is_outdated_by_other_weights_only(trained, tmp_path):
    def is_outdated(user):
        user.session.data.show(user.session.data.pictures[0])
        user.settle(lambda: user.objects.result and user.session.model.is_ready)
        user.session.poll()
        user.finish(user.session.results.compare_job)
        return user.session.results.is_outdated

    with HeadlessUser(project := shutil.copytree(trained, tmp_path / "project")) as user:
        user.session.data.show(user.session.data.pictures[0])
        user.segment()
        assert not is_outdated(user)
    affseg.train(project, steps=2, device="cpu", settings={"validation.share": 0})
    with HeadlessUser(project) as user:
        assert is_outdated(user)
