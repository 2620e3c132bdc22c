"""The Segment step: running the model, merging or splitting, and saving the objects."""

import re
from pathlib import Path

from qtpy.QtCore import QSignalBlocker
from qtpy.QtWidgets import QLabel, QProgressBar, QWidget

from affseg.blockwise.events import Estimate
from affseg.gui.context import Context
from affseg.gui.controls.dialogs import ask_where_to_save
from affseg.gui.controls.forms import SettingsForm
from affseg.gui.controls.widgets import (
    Button,
    Collapsible,
    ComboBox,
    Label,
    Section,
    Slider,
    column,
    form,
    row,
    set_tone,
    side_by_side,
)
from affseg.gui.data.section import DataSection
from affseg.gui.segment.first_guess import FirstGuessGroup
from affseg.gui.segment.folder_run import FolderRun
from affseg.gui.segment.objects_layer import ObjectsLayer
from affseg.gui.segment.run_options import RunOptionsGroup
from affseg.gui.viewer.guides import Guides
from affseg.gui.viewer.layers import image_name
from affseg.gui.viewer.live_view import LiveView
from affseg.pipelines.result_store import ResultIndex
from affseg.progress import Progress
from affseg.session.jobs import Ended, Job
from affseg.settings.choices import THRESHOLD
from affseg.text import counted, format_duration

_TIFF, _ZARR = {"TIFF (*.tif)": ".tif"}, {"OME-Zarr (*.zarr)": ".zarr"}
_OUTLINES = {"ImageJ ROI set (*.zip)": ".zip", "GeoJSON for QuPath (*.geojson)": ".geojson"}
#: Objects with more voxels than this are too many for the programs that want a TIFF.
_MAX_FOR_TIFF = 2**30
_OUTDATED = "These objects are still the first guess. 'Whole image' uses your model."
_HOW_TO_RESUME = "With the same model, '{}' resumes where it stopped."


def busy_reason(context: Context) -> str | None:
    """Why nothing more can be segmented or saved now."""
    return "Wait for it to finish, or cancel it." if any(job.is_running for job in _jobs(context)) else None


def _jobs(context: Context) -> tuple[Job, ...]:
    results = context.session.results
    return results.segment_job, results.reopen_job, results.folder_job, context.session.saver.job


class SegmentSection(Section):
    def __init__(self, context: Context, data: DataSection, live: LiveView, guides: Guides) -> None:
        super().__init__()
        self._context, self._data, self._results = context, data, context.session.results
        self._offered: object = None
        self.objects = ObjectsLayer(context)
        self.first_guess = FirstGuessGroup(context, data, guides)
        self.view = Button("This view", "Segment what is on screen.", self._segment_view)
        self.whole = Button("Whole image", "Segment all of the raw image, into the project.", self._segment_whole)
        self.folder = Button(
            "Folder...",
            "Segment, count and measure every image in a folder. The results go into a new folder beside it.",
            self._segment_folder,
        )
        self.save = Button(
            "Save...", "Save the objects as TIFF or OME-Zarr, or for Fiji or QuPath.", self._ask_where_to_save
        )
        self.cancel = Button("Cancel", "Stop. Finished blocks are saved, and the same button resumes.", self._cancel)
        self.progress = QProgressBar()
        self.slider = Slider("If objects are cut in pieces, move left. If neighbours run together, move right.")
        self.note, self.status = Label(), Label()
        self.outdated = Label()
        set_tone(self.outdated, "warning")
        self.status.setWordWrap(False)
        self.status.setMinimumWidth(110)
        self.output = self.objects.output
        self.stored = ComboBox("The results of this image that the project keeps. Corrected ones are never deleted.")
        self._stored_row = form({"Result": self.stored})
        self.form, self.large = SettingsForm(context, "segment"), RunOptionsGroup(context)
        self._running, self._outputs = row(self.progress, self.cancel), row(self.status, self.output, self.save)
        self.fold = Collapsible(
            "Watershed", "How affinities become objects. Tuned for you during training.", column(self.form.widget)
        )
        self.batch = FolderRun(context)
        slider = row(QLabel("merge more"), self.slider, QLabel("split more"))
        buttons, folds = row(self.view, self.whole, self.folder), side_by_side(QWidget(), self.fold, self.large)
        news = self._running, self.note, self.batch, self._outputs, self.outdated, self._stored_row
        self.fill("Segment", row(live.mode), self.first_guess, live.note, slider, buttons, *news, folds)
        self.slider.valueChanged.connect(
            lambda value: context.choose(context.session.settings.choices | {THRESHOLD: value / 100})
        )
        self.stored.currentIndexChanged.connect(self._reopen)
        for job in _jobs(context):
            job.on(Progress, self._show_progress)
            job.on(Estimate, lambda event: self.note.set_text(event.text))
        self._results.segment_job.ended.connect(lambda: self.note.set_text(""))
        self._results.folder_job.ended.connect(self._show_end_of_folder)
        self._results.index_job.succeeded.connect(self._show_interruption)
        self._results.replaced.connect(self._show_result)
        for signal in (context.changed, context.view_changed, context.session.settings.changed):
            signal.connect(self._update)
        if not context.reference:
            self._results.reopen_last()

    def save_to(self, path: Path) -> None:
        """Save the objects at `path`, which the user has agreed to replace."""
        with self._context.user_action():
            self._context.session.saver.save(path, overwrite=True)

    def _segment_view(self) -> None:
        context = self._context
        with context.user_action():
            if context.reference and (view := context.reference.view(context.viewer)):
                self._results.segment_view(view)
            self._show_start()

    def _segment_whole(self) -> None:
        with self._context.user_action():
            if reference := self._context.reference:
                self._results.segment(reference.image, self.large.options())
            self._show_start()

    def _segment_folder(self) -> None:
        with self._context.user_action():
            if self.batch.ask_and_start(self._data.axes.text().strip(), self.large.options()):
                self._show_start()

    def _reopen(self) -> None:
        if self.stored.value not in (None, self._results.folder):
            with self._context.user_action():
                self._results.choose(self.stored.value)

    def _show_start(self) -> None:
        self.progress.setRange(0, 0)
        self.note.set_text("")
        self.batch.hide()

    def _cancel(self) -> None:
        for job in _jobs(self._context):
            job.cancel()

    def _ask_where_to_save(self) -> None:
        reference, objects = self._context.reference, self._context.session.review.objects
        name = re.sub(r"[^\w -]+", "-", image_name(reference.layer)) + "-objects" if reference else "objects"
        is_large = objects is not None and objects.samples * objects.box.size > _MAX_FOR_TIFF
        with self._context.user_action():
            images = _ZARR | _TIFF if is_large else _TIFF | _ZARR
            if path := ask_where_to_save(self, "Save the objects", name, images | _OUTLINES):
                self._context.session.saver.save(path, overwrite=True)

    def _show_progress(self, event: Progress) -> None:
        self.progress.setRange(0, event.total if event.total > 1 else 0)
        self.progress.setValue(event.done)
        left = f", {format_duration(event.seconds_left)} left" if event.seconds_left else ""
        self.progress.setFormat(f"{event.task}: %p%{left}")

    def _show_end_of_folder(self, event: Ended) -> None:
        self.note.set_text("Stopped. " + _HOW_TO_RESUME.format(self.folder.text()) if event.cancelled else "")

    def _show_interruption(self, index: ResultIndex) -> None:
        if index.is_interrupted and not self._results.segment_job.is_running:
            self.note.set_text("The last run was not finished. " + _HOW_TO_RESUME.format(self.whole.text()))

    def _show_result(self) -> None:
        if self._results.current and not self._context.reference:
            self._data.opened.show(self._results.current.image, "raw")
            self._data.read_layers()
        self.objects.show_new()

    def _update(self) -> None:
        context, session, results = self._context, self._context.session, self._results
        if context.reference:
            session.set_image(context.reference.image)
        busy = busy_reason(context)
        untrained = None if session.model.can_segment else "Train a model first, or load one from the Project menu."
        if session.first_guess.job.is_running:
            untrained = "The first guess is being made."
        self.slider.block(None if results.current else untrained)
        is_one_image_only = session.model.source_for_any_image.settings is None
        self.folder.block(busy or untrained or ("Those labels are of one image only." if is_one_image_only else None))
        reason = busy or untrained or (None if context.reference else "Open an image first.")
        self.whole.block(reason)
        self.view.block(reason or (None if context.view else "The image is not in view."))
        is_other_image = bool(context.reference and not results.is_of(context.reference.image))
        reading = "Your corrections are being read." if session.review.is_busy else None
        self.save.block(busy or ("Segment this image first." if is_other_image else reading))
        self.stored.block(busy)
        self._running.setVisible(bool(busy))
        self._outputs.setVisible(results.current is not None and not (busy or is_other_image))
        is_outdated = results.is_guess and session.model.is_ready and not (busy or is_other_image)
        self.outdated.set_text(_OUTDATED if is_outdated else "")
        self._list_stored()
        self._count_objects()
        if not self.slider.isSliderDown():
            with QSignalBlocker(self.slider):
                self.slider.setValue(round(100 * self._threshold()))

    def _threshold(self) -> float:
        session, result = self._context.session, self._results.current
        if (threshold := session.model.source.threshold) is not None:
            return threshold
        return (result.settings if result else session.settings.automatic).segment.threshold

    def _count_objects(self) -> None:
        if result := self._results.current:
            objects = counted((self._context.session.review.current or result).count, "object")
            self.status.set_text(objects if result.sample is None else f"{objects} in view")

    def _list_stored(self) -> None:
        shown, stored = self._results.folder, self._results.index.results
        options = {**({} if shown in stored.values() else {"kept results...": None}), **stored}
        if options != self._offered:
            self._offered = options
            self.stored.offer(options)
        self.stored.set_silently(shown)
        self._stored_row.setVisible(len(options) > 1)
