import json
import shutil

import numpy as np
import pytest

from affseg.annotation.pair import Pair
from affseg.errors import InputError
from affseg.pipelines.datatypes import TrainingData
from affseg.pipelines.project import MissingImage, open_pair, record_data, relocate
from affseg.progress import NO_MONITOR
from affseg.store import recent
from affseg.store.curves import CurvePoint, append_point, read_curves, rewind_curves
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image, as_labels
from affseg.store.project import Project

from helpers import cells, write_zarr


@pytest.fixture
def project(tmp_path):
    """Its raw is a file beside it, and its labels were copied in."""
    raw = as_image(write_zarr(tmp_path / "lab" / "raw.zarr", cells().raw), ImageSpec(voxel_size=(2, 3)))
    project = Project(tmp_path / "lab" / "project")
    record_data(project, TrainingData([Pair(raw, as_labels(cells().labels))]), NO_MONITOR)
    return project


def assert_opens(folder):
    project = Project(folder)
    pair = open_pair(project, project.manifest.training[0])
    assert pair.raw.voxel_size == (2, 3)
    assert np.array_equal(pair.raw.read()[0], cells().raw)
    assert np.array_equal(pair.labels.read(), cells().labels)


def test_opening_a_new_project_writes_nothing(tmp_path):
    assert not Project(tmp_path / "new").exists
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("stray", [".DS_Store", "Thumbs.db", "desktop.ini"])
def test_what_a_file_manager_leaves_does_not_make_a_folder_used(tmp_path, stray):
    (tmp_path / stray).touch()
    Project(tmp_path).update()
    assert Project(tmp_path).exists


def test_a_project_opens_after_it_has_moved_alone(project, tmp_path):
    assert_opens(shutil.move(project.folder, tmp_path / "moved"))


def test_a_project_opens_after_it_has_moved_with_its_data(project, tmp_path):
    assert_opens(shutil.move(tmp_path / "lab", tmp_path / "moved") / "project")


def test_a_copy_needs_nothing_of_the_original(project, tmp_path):
    copy = project.copy_to(tmp_path / "lab" / "deeper" / "copy")
    shutil.rmtree(project.folder)
    assert_opens(copy.folder)
    assert_opens(shutil.move(tmp_path / "lab", tmp_path / "moved") / "deeper" / "copy")


def test_a_copy_goes_neither_into_the_project_nor_over_another(project, tmp_path):
    for folder in (project.folder / "inner", project.copy_to(tmp_path / "other").folder, tmp_path / "lab"):
        with pytest.raises(InputError, match="new or empty"):
            project.copy_to(folder)


def test_a_lost_image_is_replaced_only_by_one_that_fits(project, tmp_path):
    moved = shutil.move(tmp_path / "lab" / "raw.zarr", tmp_path / "far.zarr")
    with pytest.raises(MissingImage, match=r"raw\.zarr") as lost:
        assert_opens(project.folder)
    with pytest.raises(InputError, match="shapes"):
        relocate(project, lost.value.reference, write_zarr(tmp_path / "other.zarr", cells().raw[:9]))
    relocate(project, lost.value.reference, moved)
    assert_opens(project.folder)


def test_only_the_copies_in_use_are_kept(project):
    pair = open_pair(project, project.manifest.training[0])
    record_data(project, TrainingData([Pair(pair.raw, as_labels(cells(1).labels))]), NO_MONITOR)
    (copy,) = project.copies.iterdir()
    assert np.array_equal(as_labels(copy).read(), cells(1).labels)


@pytest.mark.parametrize("text", ["", '{"format_ver', "[]", "{}", '{"format_version": 1, "training": 3}', "\0" * 9])
def test_a_damaged_manifest_is_named_and_left_alone(project, text):
    (project.folder / "project.json").write_text(text)
    with pytest.raises(InputError, match=r"project\.json is damaged"):
        Project(project.folder)
    assert (project.folder / "project.json").read_text() == text


def test_a_newer_format_asks_for_an_upgrade(project):
    (project.folder / "project.json").write_text(json.dumps({"format_version": 99, "novelty": True}))
    with pytest.raises(InputError, match="Upgrade"):
        Project(project.folder)


def test_starting_over_keeps_the_earlier_model(project):
    for content in (b"first", b"second"):
        project.model_path.write_bytes(content)
        project.archive_training()
    assert not project.model_path.exists()
    assert {file.read_bytes() for file in project.folder.glob("earlier/*/*.safetensors")} == {b"first", b"second"}


def test_the_copy_of_a_read_only_project_can_be_written_to(project, tmp_path):
    parts = [project.folder, *project.folder.rglob("*")]
    for part in parts:
        part.chmod(0o555)
    try:
        copy = project.copy_to(tmp_path / "copy")
    finally:
        for part in parts:
            part.chmod(0o755)
    assert all(part.stat().st_mode & 0o200 for part in (copy.folder, *copy.folder.rglob("*")))


def test_curves_lose_only_rows_that_were_cut_short_or_never_saved(tmp_path):
    path = tmp_path / "curves.csv"
    rewind_curves(path, 0)
    for step in (1, 2, 3):
        append_point(path, CurvePoint(step, 0.5, 0.25, 0.01, 0.75, 1.5))
    path.write_bytes(path.read_bytes() + b"\0\xff\ninf,1,1,1,1,1\n4,0.5,0.25,0.01,0.75,1")
    assert [point.step for point in read_curves(path)] == [1, 2, 3]
    rewind_curves(path, 2)
    assert read_curves(path) == [CurvePoint(step, 0.5, 0.25, 0.01, 0.75, 1.5) for step in (1, 2)]


def test_recent_projects_are_the_newest_first_without_those_that_are_gone(project, tmp_path):
    copy, gone = project.copy_to(tmp_path / "é copy"), project.copy_to(tmp_path / "gone")
    for folder in (project.folder, copy.folder, gone.folder, project.folder):
        recent.remember(folder)
    shutil.rmtree(gone.folder)
    assert recent.recent_projects() == [project.folder, copy.folder]
