"""Checking the count without a window: what is tallied, kept, undone, outdated and reported."""

import shutil

import numpy as np
import pytest
import tifffile
from headless import HeadlessUser
from skimage.measure import regionprops

import affseg
from affseg.analysis.correcting.gestures import Stroke
from affseg.errors import InputError
from affseg.pipelines.count_check import read_check
from affseg.pipelines.inputs import RunOptions
from affseg.pipelines.models import ModelWord
from affseg.settings.choices import THRESHOLD
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image, as_labels

from helpers import cells, photo, scattered


class Checker(HeadlessUser):
    def __init__(self, folder):
        super().__init__(folder)
        self.check, self.endings = self.session.count_check, []
        self.check.rng = np.random.default_rng(0)
        self.check.ended.connect(self.endings.append)

    def show_file(self, path, raw):
        path.parent.mkdir(exist_ok=True)
        tifffile.imwrite(path, raw)
        return self.show(as_image(path), name=path.name)

    def start(self):
        self.wait(lambda: not self.check.blocker)
        self.check.start()
        self.wait_for_box()

    def wait_for_box(self):
        self.settle(lambda: self.check.can_confirm or not self.check.is_active)

    def confirm(self):
        self.check.confirm()
        self.wait_for_box()

    def report_on(self, objects, path):
        self.session.measurements.report(objects, {}, None, path)
        assert self.finish(self.session.measurements.report_job) is None
        return path.read_text()


def test_fixes_give_the_ratio_in_the_boxes_and_a_box_is_one_step_of_the_history(tmp_path):
    true = scattered(500, 200)
    guessed = true * (true % 8 > 0)
    with Checker(tmp_path / "project") as user:
        check, image = user.check, user.show_file(tmp_path / "a.tif", photo(true)).image
        with pytest.raises(InputError, match="no outlines"):
            check.start()
        user.session.first_guess.set_method(as_labels(guessed, like=image))
        user.gestures.set_starts_training(True)
        user.start()
        is_checked = np.zeros(true.shape, bool)
        while check.is_active:
            box = check.view.box
            is_checked[box.slices] = True
            for region in regionprops(true - guessed):
                if region.label in true[box.slices]:
                    user.gestures.brush(Stroke(0, (tuple(map(round, region.centroid)),), (9, 9)))
            user.confirm()
        assert (user.log.errors, user.session.training.is_running) == ([], False)
        assert user.endings[0].startswith("That is enough")

        def count(labels):
            return (np.bincount(labels[is_checked], minlength=201) / np.maximum(np.bincount(true.ravel()), 1))[1:].sum()

        finished = check.check
        assert finished.estimate.predicted == pytest.approx(count(guessed))
        assert finished.estimate.true == pytest.approx(count(true), abs=0.5)
        assert finished.estimate.interval[0] < 7 / 8 < finished.estimate.interval[1]
        assert "too low" in check.statement

        user.gestures.undo()
        user.settle()
        assert check.check.tallies == finished.tallies[:-1]
        user.gestures.redo()
        user.settle()
        user.start()
        assert check.view.box == finished.next_place.box
        user.confirm()
        assert check.is_active
        user.finish(check.save_job)
        assert read_check(user.session.project).tallies[:-1] == finished.tallies


def test_a_check_avoids_labels_outlasts_the_session_and_is_reported_until_the_model_changes(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "project")
    with Checker(folder) as user:
        user.session.data.show(user.session.data.pictures[0])
        user.start()
        assert "Open one more" in user.log.errors[0]
        for seed in (1, 2):
            user.show_file(tmp_path / "experiment" / f"{seed}.tif", cells(seed).raw)
        user.start()
        assert {place.picture for place in user.check.check.places} == {1, 2}
        while user.check.is_active:
            user.confirm()
        statement = user.check.statement
        assert "every object checked was right" in statement
        user.finish(user.check.save_job)

    affseg.segment(folder, str(tmp_path / "experiment/**/*.tif"), tmp_path / "out")
    assert f"<p>{statement}" in (tmp_path / "out/report.html").read_text()

    with Checker(folder) as user:
        session, check = user.session, user.check
        session.data.show(session.data.pictures[1])
        user.wait(lambda: check.statement)
        assert check.statement == statement
        result = user.segment()
        session.settings.choose({THRESHOLD: 0.123})
        user.settle(lambda: check.is_stale and user.objects.result is not result)
        assert check.statement.startswith("Out of date")
        assert f"<p>{statement}" in user.report_on(result, tmp_path / "checked.html")
        assert check.statement in user.report_on(user.objects.result, tmp_path / "changed.html")
        session.results.segment_folder(tmp_path / "experiment", ImageSpec(), RunOptions(tmp_path / "changed"))
        assert user.finish(session.results.folder_job) is None
        assert check.statement in (tmp_path / "changed/report.html").read_text()

        session.settings.choose({})
        user.wait(lambda: not check.is_stale)


@pytest.mark.parametrize("method", [ModelWord.THRESHOLD, ModelWord.GENERAL])
def test_a_first_guess_is_reported_only_on_its_own_result_and_changing_it_ends_the_check(tmp_path, method):
    with Checker(tmp_path / "project") as user:
        guess = user.session.first_guess
        user.show_file(tmp_path / "a.tif", photo(scattered(260, 45)))
        guess.set_diameter(24)
        guess.set_method(method)
        other = user.segment()
        guess.set_diameter(18)
        user.start()
        user.confirm()
        statement = user.check.statement
        assert "Out of date" in user.report_on(other, tmp_path / "other.html")
        assert f"<p>{statement}" in user.report_on(user.segment(), tmp_path / "own.html")
        guess.set_diameter(20)
        user.wait(lambda: not user.check.is_active)
        assert "has changed" in user.endings[0]
        assert user.check.is_stale


def test_a_damaged_check_costs_neither_the_report_nor_the_next_check(tmp_path):
    with Checker(tmp_path / "project") as user:
        user.show_file(tmp_path / "a.tif", photo(scattered(260, 45)))
        user.session.first_guess.set_method(ModelWord.THRESHOLD)
        result, project = user.segment(), user.session.project
        project.review.mkdir(exist_ok=True)
        (project.review / "count-check.json").write_text('{"model": ')
        assert "The check cannot be read" in user.report_on(result, tmp_path / "report.html")
        user.start()
        user.confirm()
        user.finish(user.check.save_job)
        assert len(read_check(project).tallies) == 1
