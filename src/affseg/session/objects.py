"""The objects on screen: the live outlines or the finished result, each with the user's gestures applied."""

import enum
from collections.abc import Callable

from psygnal import Signal

from affseg.analysis.correcting.corrected import Corrected
from affseg.annotation.painting import Painting
from affseg.inference.result import Segmentation
from affseg.progress import Monitor
from affseg.session.data import DataController
from affseg.session.jobs import Job, JobQueue, Policy, Work
from affseg.session.object_editor import ObjectEditor, Rendered, Scene
from affseg.session.preview import PreviewController, Previewed
from affseg.session.results import ResultController
from affseg.store.image import Labels, standard_shape

#: Work that changes labels or corrections, in the job's thread.
Change = Callable[[ObjectEditor, Monitor], None]


class Showing(enum.StrEnum):
    LIVE = "live outlines"
    RESULT = "finished result"
    NOTHING = "no outlines"


class ObjectController:
    """One job makes all changes and renders the objects, so each gesture sees those before it."""

    #: `result` is another, or has been corrected or merged anew.
    result_changed = Signal()
    shown_changed = Signal()

    def __init__(
        self, jobs: JobQueue, data: DataController, preview: PreviewController, results: ResultController
    ) -> None:
        self._data = data
        self._preview = preview
        self._results = results
        self._editor = ObjectEditor()
        self._rendered = Rendered()
        self._wanted = Showing.RESULT
        self._shown: Corrected | None = None
        self._is_render_waiting = self._is_changing = False
        self._waiting_changes = 0
        self.job: Job[Rendered | None] = Job(jobs, "objects", self._take, policy=Policy.QUEUE)
        self.job.ended.connect(self._end_change)
        preview.job.on(Previewed, lambda _: self._render())
        results.replaced.connect(self._take_new_result)
        results.segment_job.succeeded.connect(lambda: self.show(Showing.RESULT))
        for signal in (preview.cleared, results.rethresholded, data.current_changed, data.pairs_changed):
            signal.connect(self._render)
        data.current_changed.connect(self._update_shown)

    @property
    def showing(self) -> Showing:
        """What the user has asked for; but the live outlines for a picture that has no result."""
        image = self._data.image
        has_result = image is not None and self._results.is_of(image)
        return Showing.LIVE if self._wanted is Showing.RESULT and not has_result else self._wanted

    @property
    def is_live(self) -> bool:
        return self.showing is Showing.LIVE

    @property
    def shown(self) -> Corrected | None:
        """The objects that the tools act on. They are of the current picture."""
        return self._shown

    @property
    def result(self) -> Corrected | None:
        """The finished result. None while there is none, or its corrections are being opened."""
        result = self._rendered.result
        return result if result and self._results.has_fragments_of(result.segmentation) else None

    @property
    def result_here(self) -> Corrected | None:
        """The `result`, if it is of the current picture."""
        image = self._data.image
        return self.result if image and self._results.is_of(image) else None

    @property
    def labels(self) -> Labels | None:
        """The objects that are saved: the result, with its corrections once those are open."""
        segmentation = self.result or self._results.current
        return segmentation.objects if segmentation else None

    @property
    def fault(self) -> str | None:
        """Why the result is without the corrections that are stored with it."""
        return self._rendered.fault if self.result else None

    @property
    def is_busy(self) -> bool:
        """Whether the result is behind a gesture, or the merge-or-split slider."""
        is_behind = self._results.current is not (self.result.segmentation if self.result else None)
        return self._is_changing or self._waiting_changes > 0 or (is_behind and self.job.is_running)

    def show(self, showing: Showing) -> None:
        self._wanted = showing
        self._update_shown()

    def change(self, prepare: Callable[[], Change | None]) -> None:
        """Queue a change. `prepare` makes it when its turn comes, or returns None if nothing is left to do."""

        def prepare_work() -> Work[Rendered | None] | None:
            self._waiting_changes -= 1
            if not (change := prepare()):
                return None
            self._is_changing = True
            editor = self._editor
            return lambda monitor: change(editor, monitor)

        self._waiting_changes += 1
        self.job.schedule(prepare_work)
        # The change may make a painting, which only a later scene can hold.
        self._waiting_changes += 1
        self.job.schedule(self._prepare_render_of_change)

    def _prepare_render_of_change(self) -> Work[Rendered | None]:
        self._waiting_changes -= 1
        self._is_changing = True
        return self._rendering()

    def _render(self) -> None:
        if not self._is_render_waiting:
            self._is_render_waiting = True
            self.job.schedule(self._prepare_render)

    def _prepare_render(self) -> Work[Rendered | None]:
        self._is_render_waiting = False
        return self._rendering()

    def _rendering(self) -> Work[Rendered | None]:
        result, preview = self._results.current, self._preview.segmentation
        scene = Scene(result, self._painting_of(result), preview, self._painting_of(preview), self._preview.is_held)
        editor = self._editor
        return lambda monitor: editor.render(scene, monitor)

    def _painting_of(self, segmentation: Segmentation | None) -> Painting | None:
        picture = segmentation and self._data.picture_of(segmentation.image)
        if not (segmentation and picture and picture.painting):
            return None
        # The file may have been read with other axes since.
        is_same_grid = standard_shape(segmentation.image) == picture.painting.ids.shape
        return picture.painting if is_same_grid else None

    def _take_new_result(self) -> None:
        self._render()
        self._update_shown()

    def _take(self, rendered: Rendered | None) -> None:
        self._is_changing = False
        if rendered is None:
            return
        before, self._rendered = self._rendered.result, rendered
        self._update_shown()
        if (result := self.result) and result is not before:
            self._note_count(result)
            self.result_changed.emit()

    def _end_change(self) -> None:
        self._is_changing = False

    def _note_count(self, result: Corrected) -> None:
        segmentation = result.segmentation
        is_whole = segmentation.folder and segmentation.box == segmentation.image.box
        if is_whole and (picture := self._data.picture_of(segmentation.image)):
            self._data.set_counts({picture.place: result.count})

    def _update_shown(self) -> None:
        shown = {Showing.LIVE: self._rendered.live, Showing.RESULT: self.result}.get(self.showing)
        image = self._data.image
        if shown and not (image and shown.segmentation.image.is_same_image(image)):
            shown = None
        if shown is not self._shown:
            self._shown = shown
            self.shown_changed.emit()
