"""Disks that are full or read-only, and files that Windows does not let go of."""

import itertools
import shutil

import numpy as np
import pytest
from faults.disk import contents, full, read_only, windows_rules
from faults.user import IS_LONG, OUTPUTS, User, saved_in

import affseg
from affseg.cli.main import main
from affseg.errors import InputError
from affseg.pipelines.datatypes import View
from affseg.session.autosave import NotSaved
from affseg.store.opening import as_labels
from affseg.store.saving import save


def until_there_is_room(lab, action, check=lambda: None):
    """Try `action` with room for ever more writes, until it has all that it wants. Returns the sentences."""
    said = []
    for room in itertools.count() if IS_LONG else (4**power - 1 for power in itertools.count()):
        with full(lab, after=room) as refused:
            error = action()
        if error is None:
            assert said
            return said
        assert refused
        assert "No space left on device" in error
        assert ".partial" not in error
        said.append(error)
        check()
    raise AssertionError


def unsaved_warnings(user):
    return [event.text for event in user.log.of(NotSaved)]


def test_strokes_wait_in_memory_until_there_is_room(lab):
    with User(lab) as user:
        with full(lab):
            strokes = {1, *(user.stroke() for _ in range(5))}
            user.session.settings.choose(user.session.settings.choices | {"training.seed": 7})
            user.wait(lambda: unsaved_warnings(user))
            assert "No space left" in unsaved_warnings(user)[0]
            with User(lab.parent, shutil.copytree(lab / "project", lab.parent / "seen")) as other:
                assert other.strokes() == {1}
        user.wait(lambda: "All your strokes are saved now." in user.notices)
        with User(lab.parent, shutil.copytree(lab / "project", lab.parent / "seen again")) as other:
            assert other.strokes() == strokes
            assert other.session.settings.choices["training.seed"] == 7


def test_correcting_and_saving_on_a_full_disk_change_nothing_and_then_work(lab):
    def is_as_before():
        assert [saved_in(lab, name) for name in OUTPUTS[done:]] == [1] * (2 - done)

    with User(lab) as user:
        user.open_result()
        until_there_is_room(lab, lambda: user.correct(2))
        for done, name in enumerate(OUTPUTS):  # noqa: B007
            until_there_is_room(lab, lambda name=name: user.save(name), is_as_before)
    with User(lab) as user:
        user.open_result()
        assert [user.deleted(), *(saved_in(lab, name) for name in OUTPUTS)] == [2, 2, 2]


def test_training_on_a_full_disk_stops_with_a_sentence_and_goes_on_later(lab):
    with User(lab) as user:
        until_there_is_room(lab, user.train)
        assert user.trains_on_from() > 200


def test_annotating_and_segmenting_on_a_full_disk_stop_with_a_sentence_and_go_on_later(lab):
    shutil.rmtree(lab / "project" / "results")
    with User(lab) as user:
        until_there_is_room(lab, user.segment)
        assert user.deleted() == 0
        until_there_is_room(lab, user.annotate)
    with User(lab) as user:
        assert sum(bool(picture.painting) for picture in user.session.data.pictures) == 2


@pytest.mark.parametrize("fault", [full, read_only])
def test_strokes_that_cannot_be_saved_keep_the_user_from_leaving_once_and_go_into_a_copy(lab, fault):
    with User(lab) as user:
        marks = user.session.data.classes.marks_on(user.painting.pair).strokes
        with fault(lab / "project"):
            strokes = {1, user.stroke()}
            marks[3, 4] = 1
            with pytest.raises(InputError, match="Save as"):
                user.session.data.autosave.check_saved()
            user.session.data.autosave.check_saved()
            assert user.save_as("copy") is None
            user.session.close()
    with User(lab, "copy") as user:
        assert user.strokes() == strokes
        assert user.painting.known[...].sum() == 8
        assert user.session.data.classes.marks_on(user.painting.pair).strokes[3, 4] == 1


def test_closing_on_a_full_disk_is_told_and_frees_the_project(lab, caplog):
    user = User(lab)
    with full(lab):
        user.stroke()
        user.session.close()
    assert "strokes are not saved" in caplog.text
    with User(lab) as user:
        assert user.strokes() == {1}


def test_a_read_only_project_can_be_looked_at_and_segmented_with(lab, tmp_path):
    with read_only(tmp_path / "user data"), read_only(lab), User(lab) as user:
        user.open_result()
        assert (user.strokes(), user.deleted()) == ({1}, 1)
        user.wait(lambda: user.notices and user.session.model.is_ready)
        assert "Nothing can be saved in this project. Read-only" in user.notices[0]
        assert user.save(tmp_path / "elsewhere.tif") is None
        for error in (user.train(), user.annotate(), user.correct(2), user.save(OUTPUTS[0])):
            assert error.startswith("Read-only file system")
        user.session.settings.choose(user.session.settings.choices | {"segment.threshold": 0.9})
        user.wait(lambda: user.session.results.current.settings.segment.threshold == 0.9)
        raw = user.painting.pair.raw
        user.session.results.segment_view(View(raw, 0, raw.box))
        assert user.finish(user.session.results.segment_job) is None
        assert affseg.segment(lab / "project", lab / "raw.zarr", device="cpu").read().max() > 10


def test_commands_name_the_folder_that_is_read_only(lab, capsys):
    project, raw = str(lab / "project"), str(lab / "raw.zarr")
    commands = [
        ["train", project, "--steps", "1"],
        ["segment", project, raw, str(lab / "new.zarr")],
        ["measure", str(lab / "saved.tif"), str(lab / "new.csv")],
        ["export", project, str(lab / "new.safetensors")],
    ]
    for command in commands:
        with read_only(lab):
            assert main(command)
        said = " ".join(capsys.readouterr().err.split())
        assert f"Read-only file system ({lab}" in said


def test_nothing_that_is_open_is_moved_or_deleted(lab):
    with windows_rules(lab) as refused, User(lab) as user:
        user.stroke()
        user.open_result()
        errors = [user.train(), user.correct(2), user.correct(1), *map(user.save, OUTPUTS), user.segment()]
        assert user.save_as("copy") is None
        user.session.training.start_over()
    assert errors == [None] * 6
    # Those are files that another thread was reading for a moment.
    assert all(refused.count(path) < 20 for path in refused)


def test_a_file_that_another_program_has_open_stops_only_what_must_replace_it(lab):
    project = lab / "project"
    with windows_rules(lab), User(lab) as user:
        user.open_result()
        user.wait(lambda: user.session.model.is_ready)
        assert user.correct(2) is None
        user.settle()
        user.session.data.autosave.flush()
        before = contents(lab)
        for name, file in zip(OUTPUTS, ("saved.zarr/0/0/0", "saved.tif"), strict=True):
            with (lab / file).open("rb"):
                assert "used by another process" in user.save(name)
        with (project / "curves.csv").open("rb"):
            with pytest.raises(PermissionError):
                user.session.training.start_over()
            assert before.items() <= contents(lab).items()
            with min((project / "checkpoints").iterdir()).open("rb"):
                assert user.train() is None


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_file_that_lacks_room_for_its_last_byte_does_not_replace_a_whole_one(tmp_path, name):
    resource = pytest.importorskip("resource", reason="Windows has no limit on the size of files")
    labels = as_labels(np.random.default_rng(0).integers(0, 999, (61, 77), np.uint16))
    save(labels, tmp_path / name)
    before, usual = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max(len(file or b"") for file in before.values()) - 1, usual[1]))
    try:
        with pytest.raises(OSError, match=name):
            save(labels, tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert contents(tmp_path) == before
