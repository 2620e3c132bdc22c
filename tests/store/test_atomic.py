from pathlib import Path

import pytest

from affseg.store.atomic import replacing, write_bytes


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
    rename = Path.rename

    def locked(path, target):
        if (path / "new").exists():
            raise PermissionError("in use")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", locked)
    with pytest.raises(PermissionError), replacing(tmp_path / "it") as scratch:
        make(scratch, "folder", "new")
    assert content(tmp_path / "it") == "old"


def test_missing_folders_are_made(tmp_path):
    write_bytes(tmp_path / "a" / "b" / "it", b"new")
    assert content(tmp_path / "a" / "b" / "it") == "new"
