"""All of a project's pictures at once: segmenting, correcting and measuring them, with several kinds of object."""

import shutil

import numpy as np
import pandas as pd
import pytest
import tifffile
from headless import HeadlessUser
from skimage.measure import regionprops

import affseg
from affseg.analysis.correcting import edits
from affseg.analysis.correcting.journal import Filters
from affseg.cli.main import main
from affseg.pipelines import segment_interactive
from affseg.pipelines.inputs import RunOptions
from affseg.pipelines.models import ModelWord
from affseg.pipelines.sample_experiment import write_sample_experiment
from affseg.progress import Cancelled
from affseg.simulation import translocation
from affseg.store.experiment import find_experiment
from affseg.store.project import Project


class User(HeadlessUser):
    """Segments by a threshold, which is quick."""

    def __init__(self, folder, diameter=24):
        super().__init__(folder)
        self.data, self.kinds, self.all = self.session.data, self.session.kinds, self.session.all_pictures
        self.session.first_guess.set_method(ModelWord.THRESHOLD)
        self.session.first_guess.set_diameter(diameter)

    def add(self, folder, channels=(0,)):
        self.data.add_experiment(find_experiment(folder))
        self.data.set_channels(channels)

    def look_at(self, number):
        self.data.show(self.data.pictures[number])
        self.settle(lambda: self.objects.result_here)
        return self.objects.result_here

    def segment_all(self):
        self.data.show(self.data.current or self.data.pictures[0])
        self.wait(lambda: self.session.model.can_segment)
        self.all.segment(RunOptions())
        assert self.finish(self.all.job) is None

    def tables(self, path, stem=None):
        self.session.experiment.save(path, "")
        assert self.finish(self.session.experiment.save_job) is None
        return [pd.read_csv(path.with_stem(f"{stem or path.stem}{ending}")) for ending in ("", "-counts")]

    def warnings(self):
        self.session.experiment.watch(True)
        self.wait(lambda: not self.session.experiment.job.is_running)
        self.session.experiment.watch(False)
        return " ".join(self.session.experiment.measured.warnings)


@pytest.fixture
def truth(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_sample_experiment(tmp_path / "experiment", translocation.experiment(2, (96, 128)))


@pytest.fixture
def user(truth, tmp_path):
    with User(tmp_path / "project") as user:
        user.add(tmp_path / "experiment")
        yield user


def test_the_window_and_the_command_line_write_the_same_tables(user, tmp_path):
    assert main(["segment", "threshold", "experiment/**/*.tif", "out", "--channels=0", "--diameter=24"]) == 0
    user.segment_all()
    for ours, ending in zip(user.tables(tmp_path / "table.csv"), ("", "-counts"), strict=True):
        pd.testing.assert_frame_equal(ours, pd.read_csv(f"out/measurements{ending}.csv"), atol=0.01)


def test_corrections_and_filters_reach_the_table_and_outlast_another_model(user, truth, tmp_path):
    user.segment_all()
    before = user.tables(tmp_path / "before.csv")[0]
    rejected = regionprops(user.look_at(2).objects.read())[0]
    user.gestures.reject(0, tuple(map(round, rejected.centroid)))
    user.settle()
    user.data.autosave.flush()
    expected = before.query(f"not (file == 'drug/field1.tif' and id == {rejected.label})")
    assert len(affseg.measure(user.session.results.folder)) == len(truth["drug/field1"].ratios) - 1
    assert user.warnings() == ""

    smallest = int(before["voxels"].median())
    user.all.filter(Filters(smallest=smallest))
    user.finish(user.all.job)
    assert user.tables(tmp_path / "filtered.csv")[0]["voxels"].tolist() == [
        v for v in expected["voxels"] if v >= smallest
    ]
    user.all.undo()
    user.finish(user.all.job)
    assert user.tables(tmp_path / "undone.csv")[0]["voxels"].tolist() == expected["voxels"].tolist()

    user.look_at(1)
    user.gestures.do("filter", make_edit=lambda *_: edits.set_filters(Filters(smallest=10_000)))
    user.settle()
    assert "filters differ in DMSO/field2.tif" in user.warnings()
    user.look_at(0)
    user.session.first_guess.set_diameter(25)
    user.segment_all()
    true = [len(field.ratios) for field in truth.values()]
    assert user.tables(tmp_path / "again.csv")[1]["objects"].tolist() == [true[0], 0, true[2] - 1, true[3]]


def test_a_stopped_run_gives_an_unfinished_table_without_the_earlier_model_and_resumes(user, tmp_path, monkeypatch):
    user.segment_all()
    segment_into, done = segment_interactive.segment_into, []

    def stop_at_the_third(model, image, *others):
        done.append(image.name)
        if len(done) == 3:
            raise Cancelled
        return segment_into(model, image, *others)

    monkeypatch.setattr(segment_interactive, "segment_into", stop_at_the_third)
    user.session.first_guess.set_diameter(25)
    user.segment_all()
    user.session.close()
    with User(tmp_path / "project", 25) as later:
        rows, summary = later.tables(tmp_path / "table.csv", "table-unfinished")
        assert summary["status"].tolist() == ["done", "done", "not done yet", "not done yet"]
        assert (set(rows["condition"]), (tmp_path / "table.csv").exists()) == ({"DMSO"}, False)
        assert "Unfinished: 2 of 4" in (tmp_path / "table-unfinished-report.html").read_text(encoding="utf-8")
        later.segment_all()
        assert [name[-15:] for name in done[3:]] == ["drug/field1.tif", "drug/field2.tif"]
        assert set(later.tables(tmp_path / "table.csv")[1]["status"]) == {"done"}
        later.session.first_guess.set_diameter(24)
        later.segment()
        assert "Another model has segmented DMSO/field1.tif" in later.warnings()


def test_kinds_share_the_pictures_and_are_related_as_on_the_command_line(user, truth, tmp_path):
    user.kinds.change("nuclei", (0,))
    cells = user.kinds.add("Cells / all", (1,))
    user.session.close()
    with User(cells, 54) as user:
        user.data.set_condition(user.data.pictures[:1], "control")
        user.data.remove(user.data.pictures[3:])
        user.segment_all()
        user.kinds.relate(user.kinds.others, 3)
        assert "'nuclei' has no objects" in user.warnings()
    with User(tmp_path / "project") as user:
        assert [(picture.condition, picture.source.channels) for picture in user.data.pictures] == [
            (condition, (0,)) for condition in ("control", "DMSO", "drug")
        ]
        user.segment_all()
        gone = regionprops(user.look_at(0).objects.read())[0]
        user.gestures.reject(0, tuple(map(round, gone.centroid)))
        user.settle()
        user.all.save(tmp_path / "nuclei", ".tif")
        user.finish(user.all.job)
    copy = Project(cells).copy_to(tmp_path / "elsewhere" / "copy")
    shutil.rmtree(tmp_path / "project")
    with User(copy.folder, 54) as user:
        assert (user.kinds.name, user.data.channels) == ("Cells / all", (1,))
        user.all.save(tmp_path / "cells", ".tif")
        user.finish(user.all.job)
        rows = user.tables(tmp_path / "table.csv")[0].query("file == 'DMSO/field1.tif'")
        labels, nuclei, raw = (f"{folder}/DMSO/field1.tif" for folder in ("cells", "nuclei", "experiment"))
        expected = affseg.measure(labels, raw=raw, inside={"nuclei": nuclei}, ring=3)
        assert set(rows) - set(expected) == {"condition", "confidence"}
        numbers = list(expected.select_dtypes("number"))
        np.testing.assert_allclose(rows[numbers], expected[numbers].astype(float))
        assert rows["nuclei_count"].sum() == len(truth["DMSO/field1"].ratios) - 1

        user.all.seed(user.kinds.others[0])
        user.finish(user.all.job)
        rows = user.tables(tmp_path / "seeded.csv")[0]
        assert rows["nuclei_count"].tolist() == [1] * (sum(len(f.ratios) for f in list(truth.values())[:3]) - 1)


def test_an_image_without_a_file_reaches_a_new_kind(tmp_path):
    field = translocation.translocation(1, (64, 64))
    with User(tmp_path / "project") as user:
        user.show(affseg.open_image(field.raw, axes="cyx"))
        with pytest.raises(affseg.InputError, match="'Objects' already"):
            user.kinds.add("Objects", None)
        spots = user.kinds.add("spots", (1,))
    with User(spots) as user:
        np.testing.assert_array_equal(user.data.pictures[0].open().read(), field.raw[1:])


def test_adding_a_folder_again_doubles_nothing_and_names_stay_apart(user, tmp_path):
    user.data.set_condition(user.data.pictures[:1], "control")
    user.add(tmp_path / "experiment")
    assert [picture.condition for picture in user.data.pictures] == ["control", "DMSO", "drug", "drug"]
    user.data.add_experiment(find_experiment(tmp_path / "experiment").regrouped({"folder 1": "channel"}))
    assert len(user.data.pictures) == 2
    user.add(tmp_path / "experiment")
    user.add(shutil.copytree(tmp_path / "experiment", tmp_path / "day 2"))
    assert [picture.name for picture in user.data.pictures[3:5]] == ["drug/field2.tif", "day 2/DMSO/field1.tif"]

    user.data.remove(user.data.pictures[2:])
    for picture in user.data.pictures:
        user.data.rename(picture, "../a")
    user.segment_all()
    summary = user.tables(tmp_path / "table.csv")[1]
    assert summary[["file", "objects"]].to_numpy().tolist() == [
        [name, picture.count] for name, picture in zip(("../a", "../a (2)"), user.data.pictures, strict=True)
    ]
    user.all.save(tmp_path / "objects", ".tif")
    user.finish(user.all.job)
    assert len(list(tmp_path.glob("objects/*/*.tif"))) == 2


def test_all_pictures_can_be_read_like_the_current_one(tmp_path):
    (tmp_path / "stacks").mkdir()
    for name in "ab":
        tifffile.imwrite(tmp_path / f"stacks/{name}.tif", np.zeros((6, 32, 32), np.uint8))
    with User(tmp_path / "project") as user:
        user.add(tmp_path / "stacks", None)
        first, second = user.data.pictures
        user.data.show(first)
        user.data.reread(first, affseg.open_image(first.source.path, axes="cyx", voxel_size=(0.2, 0.2)))
        user.data.read_all_like_current()
        assert (second.open().channels, second.open().voxel_size) == (6, (0.2, 0.2))
