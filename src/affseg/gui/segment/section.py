"""The Segment step: running the model, merging or splitting, and saving the objects."""

import re
from pathlib import Path

from qtpy.QtWidgets import QLabel, QProgressBar, QWidget

from affseg.blockwise.events import Estimate
from affseg.gui.context import Context
from affseg.gui.controls.dialogs import ask_where_to_save
from affseg.gui.controls.forms import SettingsForm
from affseg.gui.controls.widgets import (
    Button,
    Choice,
    Fold,
    Section,
    Slider,
    Text,
    column,
    form,
    row,
    side_by_side,
)
from affseg.gui.data.section import DataSection
from affseg.gui.segment.folder_run import FolderRun
from affseg.gui.segment.objects_layer import ObjectsLayer
from affseg.gui.segment.run_fold import RunFold
from affseg.gui.viewer.layers import image_name
from affseg.gui.viewer.live_view import LiveView
from affseg.pipelines.result_store import ResultIndex
from affseg.progress import Progress
from affseg.session.events import ModelReady, Segmented
from affseg.session.jobs import Ended
from affseg.settings.choices import FIELDS, THRESHOLD
from affseg.store.image import Image
from affseg.text import counted, format_duration
from affseg.training.events import Started, Validated

_TIFF, _ZARR = {"TIFF (*.tif)": ".tif"}, {"OME-Zarr (*.zarr)": ".zarr"}
#: Objects with more voxels than this are too many for the programs that want a TIFF.
_MAX_FOR_TIFF = 2**30
_JOBS = ("segment", "folder", "save")
_GOES_ON = "With the same model, '{}' goes on where it stopped."


def busy_reason(context: Context) -> str | None:
    """Why nothing more can be segmented or saved now."""
    return "Wait for it to finish, or cancel it." if any(map(context.session.jobs.is_running, _JOBS)) else None


class SegmentSection(Section):
    def __init__(self, context: Context, data: DataSection, live: LiveView) -> None:
        super().__init__()
        self._context, self._data, self._results = context, data, context.session.results
        self._tuned: float = FIELDS[THRESHOLD].default
        self._image: Image | None = None
        self._offered: object = None
        self.objects = ObjectsLayer(context)
        self.view = Button("This view", "Segment what is on screen.", lambda: self._segment(whole=False))
        self.whole = Button(
            "Whole image",
            "Segment all of the raw image, and keep it in the project.",
            lambda: self._segment(whole=True),
        )
        self.folder = Button(
            "Folder...",
            "Segment, count and measure every image in a folder. The results go into a new folder beside it.",
            self._segment_folder,
        )
        self.save = Button("Save...", "Save the objects as TIFF or OME-Zarr.", self._ask_where_to_save)
        self.cancel = Button("Cancel", "Stop. What is done is kept, and the same button goes on with it.", self._cancel)
        self.progress = QProgressBar()
        self.slider = Slider("If objects are cut in pieces, move left. If neighbours run together, move right.")
        self.note, self.status = Text(), Text()
        self.status.setWordWrap(False)
        self.status.setMinimumWidth(110)
        self.output = self.objects.output
        self.stored = Choice("The results of this image that the project keeps. Corrected ones are never deleted.")
        self._kept = form({"Result": self.stored})
        self.form, self.large = SettingsForm(context, "segment"), RunFold(context)
        self._running, self._outputs = row(self.progress, self.cancel), row(self.status, self.output, self.save)
        self.fold = Fold(
            "Watershed", "How affinities become objects. Tuned for you during training.", column(self.form.widget)
        )
        self.batch = FolderRun(context)
        slider = row(QLabel("merge more"), self.slider, QLabel("split more"))
        buttons, folds = row(self.view, self.whole, self.folder), side_by_side(QWidget(), self.fold, self.large)
        news = self._running, self.note, self.batch, self._outputs, self._kept
        self.fill("Segment", row(live.mode), live.note, slider, buttons, *news, folds)
        self.slider.valueChanged.connect(
            lambda value: context.choose(context.session.choices | {THRESHOLD: value / 100})
        )
        self.stored.currentIndexChanged.connect(self._reopen)
        context.happened.connect(self._follow)
        for signal in (context.changed, context.view_changed, context.choices_changed):
            signal.connect(self._update)
        if not context.reference:
            self._results.reopen_last()

    def save_to(self, path: Path) -> None:
        """The user has agreed to replace what is at `path`."""
        with self._context.reporting():
            self._results.save(path, overwrite=True)

    def _segment(self, *, whole: bool) -> None:
        self._data.settle()
        context, reference = self._context, self._context.reference
        with context.reporting():
            if reference and whole:
                self._results.segment(reference.image, options=self.large.options())
            elif reference and (view := reference.view(context.viewer)):
                self._results.segment(view)
            self._show_start()

    def _segment_folder(self) -> None:
        self._data.settle()
        with self._context.reporting():
            if self.batch.ask_and_start(self._data.axes.text().strip(), self.large.options()):
                self._show_start()

    def _reopen(self) -> None:
        if self.stored.value not in (None, self._results.folder):
            with self._context.reporting():
                self._results.choose(self.stored.value)

    def _show_start(self) -> None:
        self.progress.setRange(0, 0)
        self.note.say("")
        self.batch.hide()

    def _cancel(self) -> None:
        for kind in _JOBS:
            self._context.session.jobs.cancel(kind)

    def _ask_where_to_save(self) -> None:
        reference, objects = self._context.reference, self._results.objects
        name = re.sub(r"[^\w -]+", "-", image_name(reference.layer)) + "-objects" if reference else "objects"
        is_large = objects is not None and objects.samples * objects.box.size > _MAX_FOR_TIFF
        with self._context.reporting():
            if path := ask_where_to_save(self, "Save the objects", name, _ZARR | _TIFF if is_large else _TIFF | _ZARR):
                self._results.save(path, overwrite=True)

    def _follow(self, kind: str, event: object) -> None:
        match event:
            case Progress(task, done, total, seconds_left) if kind in _JOBS:
                self.progress.setRange(0, total if total > 1 else 0)
                self.progress.setValue(done)
                left = f", {format_duration(seconds_left)} left" if seconds_left else ""
                self.progress.setFormat(f"{task}: %p%{left}")
            case Estimate() if kind in _JOBS:
                self.note.say(event.text)
            case Ended(cancelled=True) if kind == "folder":
                self.note.say("Stopped. " + _GOES_ON.format(self.folder.text()))
            case Ended() if kind in ("segment", "folder"):
                self.note.say("")
            case ResultIndex(is_interrupted=True) if not self._context.session.jobs.is_running("segment"):
                self.note.say("The last run was not finished. " + _GOES_ON.format(self.whole.text()))
            case Started(settings=settings) | Validated(settings=settings):
                self._tuned = settings.segment.threshold
            case ModelReady(model):
                self._tuned = model.settings.segment.threshold
            case Segmented() if kind == "table":
                self.objects.redraw()
            case Segmented(segmentation):
                if not self._context.session.has_model:
                    self._tuned = segmentation.settings.segment.threshold
                if not self._context.reference:
                    self._data.opened.show(segmentation.image, "raw")
                    self._data.read_layers()
                self.objects.show_new()

    def _update(self) -> None:
        context, session, results = self._context, self._context.session, self._results
        if context.reference and context.reference.image is not self._image:
            self._image = context.reference.image
            results.turn_to(self._image)
        busy = busy_reason(context)
        untrained = None if session.has_model else "Train a model first, or load one from the Project menu."
        self.slider.block(None if results.current else untrained)
        self.folder.block(busy or untrained)
        reason = busy or untrained or (None if context.reference else "Open an image first.")
        self.whole.block(reason)
        self.view.block(reason or (None if context.view else "The image is not in view."))
        is_anothers = bool(context.reference and not results.is_of(context.reference.image))
        reading = "Your corrections are being read." if session.jobs.is_running("corrections") else None
        self.save.block(busy or ("Segment this image first." if is_anothers else reading))
        self.stored.block(busy)
        self._running.setVisible(bool(busy))
        self._outputs.setVisible(results.current is not None and not (busy or is_anothers))
        self._list_stored()
        self._count_objects()
        if not self.slider.isSliderDown():
            self.slider.blockSignals(True)
            self.slider.setValue(round(100 * session.choices.get(THRESHOLD, self._tuned)))
            self.slider.blockSignals(False)

    def _count_objects(self) -> None:
        if result := self._results.current:
            count = result.count if self._results.corrected_count is None else self._results.corrected_count
            self.status.say(counted(count, "object") + " in view" * (result.sample is not None))

    def _list_stored(self) -> None:
        shown, kept = self._results.folder, self._results.shelf.results
        options = {**({} if shown in kept.values() else {"kept results...": None}), **kept}
        if options != self._offered:
            self._offered = options
            self.stored.offer(options)
        self.stored.blockSignals(True)
        self.stored.value = shown
        self.stored.blockSignals(False)
        self._kept.setVisible(len(options) > 1)
