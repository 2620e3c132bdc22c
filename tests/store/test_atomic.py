import time
from pathlib import Path

import pytest
from faults.disk import crash_states

from affseg.store.atomic import remove, replacing, scratch_beside, write_bytes


def make(path, kind, text):
    if kind == "folder":
        path.mkdir()
        path /= text
    path.write_text(text)


def content(path):
    return "".join(file.read_text() for file in path.iterdir()) if path.is_dir() else path.read_text()


@pytest.mark.parametrize("old", ["file", "folder"])
@pytest.mark.parametrize("new", ["file", "folder"])
def test_the_old_stays_until_the_new_is_whole_and_then_nothing_of_it_is_left(tmp_path, old, new):
    make(tmp_path / "it", old, "old")
    with replacing(tmp_path / "it") as scratch:
        make(scratch, new, "new")
        assert content(tmp_path / "it") == "old"
    assert content(tmp_path / "it") == "new"
    assert list(tmp_path.iterdir()) == [tmp_path / "it"]


@pytest.mark.parametrize("kind", ["file", "folder"])
def test_an_interrupted_write_changes_nothing(tmp_path, kind):
    make(tmp_path / "it", kind, "old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "it") as scratch:  # noqa: PT012
        make(scratch, kind, "new")
        raise KeyboardInterrupt
    assert content(tmp_path / "it") == "old"
    assert list(tmp_path.iterdir()) == [tmp_path / "it"]


def test_the_old_folder_comes_back_if_the_new_cannot_be_moved_in(tmp_path, monkeypatch):
    make(tmp_path / "it", "folder", "old")
    replace = Path.replace

    def failing(path, target):
        if (path / "new").exists():
            raise OSError("cannot")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(OSError, match="cannot"), replacing(tmp_path / "it") as scratch:
        make(scratch, "folder", "new")
    assert content(tmp_path / "it") == "old"


def test_missing_folders_are_made(tmp_path):
    write_bytes(tmp_path / "a" / "b" / "it", b"new")
    assert content(tmp_path / "a" / "b" / "it") == "new"


def test_a_folder_that_is_being_deleted_is_never_there_in_part(tmp_path):
    (folder := tmp_path / "root" / "it").mkdir(parents=True)
    for name in "abc":
        (folder / name).touch()
    with crash_states(folder.parent, tmp_path / "states") as states:
        remove(folder)
    assert [(state / "it").exists() for state, _ in states] == [False]
    assert not list(folder.parent.iterdir())


@pytest.mark.parametrize("kind", ["file", "folder"])
@pytest.mark.parametrize("hours", [0.9, 1.1])
def test_scratch_that_a_crash_has_left_is_deleted_an_hour_later(tmp_path, monkeypatch, kind, hours):
    with scratch_beside(tmp_path / "first" / "it") as scratch:
        make(scratch, kind, "half")
        make(scratch.with_name("download.partial"), "file", "the user's")
        folder = scratch.parent.rename(tmp_path / "left")
    later = time.time() + 3600 * hours
    monkeypatch.setattr(time, "time", lambda: later)
    write_bytes(folder / "other", b"")
    assert (folder / scratch.name).exists() == (hours < 1)
    assert (folder / "download.partial").exists()
