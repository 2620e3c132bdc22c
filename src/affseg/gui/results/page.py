"""The Results page: running the model, merging or splitting, and saving the objects."""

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
    Slider,
    column,
    fill_page,
    form,
    row,
    set_tone,
)
from affseg.gui.images.picture_layers import PictureLayers
from affseg.gui.measure.row import MeasureRow
from affseg.gui.results.counts import CountsGroup
from affseg.gui.results.filters import FiltersGroup
from affseg.gui.results.folder_run import FolderRun
from affseg.gui.results.object_classes import ObjectClassesGroup
from affseg.gui.results.precomputed import PrecomputedGroup
from affseg.gui.results.run_options import RunOptionsGroup
from affseg.gui.results.uncertainty import UncertaintyGroup
from affseg.gui.viewer.pointer import Pointer
from affseg.pipelines.result_store import ResultIndex
from affseg.progress import Progress
from affseg.session.jobs import Ended
from affseg.settings.choices import THRESHOLD
from affseg.text import format_duration

_TIFF, _ZARR = {"TIFF (*.tif)": ".tif"}, {"OME-Zarr (*.zarr)": ".zarr"}
_OUTLINES = {"ImageJ ROI set (*.zip)": ".zip", "GeoJSON for QuPath (*.geojson)": ".geojson"}
#: Objects with more voxels than this are too many for the programs that want a TIFF.
_MAX_FOR_TIFF = 2**30
_OUTDATED = "These objects are not from the model in use. Press 'This picture' to segment it again."
_HOW_TO_RESUME = "With the same model, '{}' resumes where it stopped."


class ResultsPage(QWidget):
    def __init__(self, context: Context, layers: PictureLayers, pointer: Pointer) -> None:
        super().__init__()
        self._context, self._results = context, context.session.results
        self._offered: object = None
        self.view = Button("This view", "Segment what is on screen.", self._segment_view)
        self.whole = Button(
            "This picture", "Segment and count all of this picture, into the project.", self._segment_whole
        )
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
        self.note = Label()
        self.outdated = Label()
        set_tone(self.outdated, "warning")
        self.stored = ComboBox("The results of this image that the project keeps. Corrected ones are never deleted.")
        self._stored_row = form({"Result": self.stored})
        self.form, self.large = SettingsForm(context, "segment"), RunOptionsGroup(context)
        self._running = row(self.progress, self.cancel)
        self.fold = Collapsible(
            "Watershed", "How affinities become objects. Tuned for you during training.", column(self.form.widget)
        )
        self.batch = FolderRun(context)
        slider = row(QLabel("merge more"), self.slider, QLabel("split more"))
        self.measure = MeasureRow(context, self.save)
        self.filters = FiltersGroup(context)
        self.uncertainty = UncertaintyGroup(context)
        self.object_classes = ObjectClassesGroup(context, pointer)
        self.affinities = PrecomputedGroup(context, layers, self.large.options)
        buttons = row(QLabel("Segment"), self.view, self.whole, self.folder)
        news = self._running, self.note, self.batch, self.outdated, self._stored_row
        folds = self.filters, self.object_classes, self.uncertainty, self.measure.truth, self.fold, self.large
        self.counts = CountsGroup(context)
        fill_page(self, self.counts, buttons, slider, self.measure, *news, *folds, self.affinities)
        self.slider.valueChanged.connect(
            lambda value: context.choose(context.session.settings.choices | {THRESHOLD: value / 100})
        )
        self.stored.currentIndexChanged.connect(self._reopen)
        for job in context.session.segmenting_jobs:
            job.on(Progress, self._show_progress)
            job.on(Estimate, lambda event: self.note.set_text(event.text))
        self._results.segment_job.ended.connect(lambda: self.note.set_text(""))
        self._results.folder_job.ended.connect(self._show_end_of_folder)
        self._results.index_job.succeeded.connect(self._show_interruption)
        for signal in (context.changed, context.view_changed, context.session.settings.changed):
            signal.connect(self._update)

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
            if self.batch.ask_and_start(self.large.options()):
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
        for job in self._context.session.segmenting_jobs:
            job.cancel()

    def _ask_where_to_save(self) -> None:
        picture, objects = self._context.session.data.current, self._context.session.objects.labels
        name = re.sub(r"[^\w -]+", "-", picture.name) + "-objects" if picture else "objects"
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

    def _update(self) -> None:
        context, session, results = self._context, self._context.session, self._results
        busy = session.segmenting_blocker
        untrained = None if session.model.can_segment else "Train a model first, or load one from the Project menu."
        if untrained and session.model.source.can_count:
            untrained = "This model has learned from dots alone, so it counts objects but cannot outline them."
        if session.first_guess.job.is_running:
            untrained = "The first guess is being made."
        self.slider.block(None if results.current else untrained)
        is_one_image_only = session.model.source_for_any_image.settings is None
        self.folder.block(busy or untrained or ("Those labels are of one image only." if is_one_image_only else None))
        reason = busy or untrained or (None if context.reference else "Open an image first.")
        self.whole.block(reason)
        self.view.block(reason or (None if context.view else "The image is not in view."))
        has_result = context.raw is not None and results.is_of(context.raw)
        reading = "Your corrections are being applied." if session.objects.is_busy else None
        self.save.block(busy or (reading if has_result else "Segment this picture first."))
        self.stored.block(busy)
        self._running.setVisible(bool(busy))
        fault = session.objects.fault and f"The stored filters and corrections are left out. {session.objects.fault}"
        self.outdated.set_text(fault or (_OUTDATED if results.is_outdated else "") if has_result and not busy else "")
        self._list_stored()
        if not self.slider.isSliderDown():
            with QSignalBlocker(self.slider):
                self.slider.setValue(round(100 * self._threshold()))

    def _threshold(self) -> float:
        session, result = self._context.session, self._results.current
        if (threshold := session.model.source.threshold) is not None:
            return threshold
        return (result.settings if result else session.settings.automatic).segment.threshold

    def _list_stored(self) -> None:
        shown, stored = self._results.folder, self._results.index.results
        options = {**({} if shown in stored.values() else {"kept results...": None}), **stored}
        if options != self._offered:
            self._offered = options
            self.stored.offer(options)
        self.stored.set_silently(shown)
        self._stored_row.setVisible(len(options) > 1)
