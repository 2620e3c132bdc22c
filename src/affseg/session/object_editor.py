"""The objects as the background job sees them: the open corrections, and the labels laid over what is predicted."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.corrections import Corrections
from affseg.analysis.correcting.journal import Edit
from affseg.analysis.correcting.overlay import LabelOverlay
from affseg.annotation.painting import Painting
from affseg.errors import InputError, explain
from affseg.inference.result import Segmentation
from affseg.pipelines.result_store import earlier_corrections, has_corrections, open_corrections
from affseg.progress import Monitor


@dataclass(frozen=True)
class Scene:
    """The finished result and the live preview, each with the painting of its image."""

    result: Segmentation | None
    result_painting: Painting | None
    preview: Segmentation | None
    preview_painting: Painting | None
    #: Whether the count of the preview is being checked. Then the user alone says what is no object.
    is_checked: bool = False


@dataclass(frozen=True)
class Rendered:
    """A `Scene` with the user's gestures applied."""

    result: Corrected | None = None
    live: Corrected | None = None
    #: Why the corrections that are stored with the result could not be opened.
    fault: str | None = None


class ObjectEditor:
    """It belongs to the work whose turn it is, and never to the session's thread."""

    def __init__(self) -> None:
        self._corrections: Corrections | None = None
        self._folder: Path | None = None
        self._fault: str | None = None
        self._is_edited = False
        self._preview: Corrected | None = None
        self._checked: Segmentation | None = None
        self._overlays: dict[str, LabelOverlay] = {}
        #: How many objects were dropped as look-alikes from those that `objects_of` gave last.
        self.look_alikes = 0

    def render(self, scene: Scene, monitor: Monitor) -> Rendered:
        self._checked = scene.preview if scene.is_checked else None
        if scene.result:
            self._follow(scene.result, monitor)
        result = self.objects_of(scene.result, scene.result_painting, monitor) if scene.result else None
        live = self.objects_of(scene.preview, scene.preview_painting, monitor) if scene.preview else None
        return Rendered(result, live, self._fault if result else None)

    def objects_of(self, segmentation: Segmentation, painting: Painting | None, monitor: Monitor) -> Corrected:
        """The open result, or any other segmentation, with the pinned labels laid over it."""
        if self._corrections and self._corrections.current.segmentation.fragments is segmentation.fragments:
            kind, base = "result", self._corrections.current
        else:
            if not (self._preview and self._preview.segmentation is segmentation):
                self._preview = Corrected(segmentation, segmentation.lut, ())
            kind = "check" if segmentation is self._checked else "preview"
            base = self._preview
        if painting is None:
            return base
        if kind not in self._overlays or self._overlays[kind].painting is not painting:
            self._overlays[kind] = LabelOverlay(painting, drops_look_alikes=kind != "check")
        objects = self._overlays[kind].apply(base, monitor)
        self.look_alikes = self._overlays[kind].look_alikes
        return objects

    def edit_result(self, make_edit: Callable[[Corrected, Monitor], Edit], monitor: Monitor) -> Edit:
        """Store an edit with the result. It is made from the result without the labels, which are laid over it."""
        if not self._corrections or self._fault:
            raise InputError(self._fault or "Segment the picture first.")
        edit = make_edit(self._corrections.current, monitor)
        self._corrections.apply(edit)
        self._is_edited = True
        return edit

    def undo_edit(self, edit: Edit) -> bool:
        """Take `edit` back if it is the last of the open result, and say whether it was."""
        corrections = self._corrections
        return bool(corrections and corrections.to_undo is edit and corrections.undo())

    def redo_edit(self, edit: Edit) -> bool:
        corrections = self._corrections
        return bool(corrections and corrections.to_redo is edit and corrections.redo())

    def _follow(self, result: Segmentation, monitor: Monitor) -> None:
        corrections = self._corrections
        if not corrections or corrections.current.segmentation.fragments is not result.fragments:
            self._open(result, monitor)
        elif corrections.current.segmentation is not result:
            corrections.set_segmentation(result)

    def _open(self, result: Segmentation, monitor: Monitor) -> None:
        corrections, fault = Corrections(result), None
        if folder := result.folder:
            try:
                corrections = open_corrections(result, folder, monitor)
            except (InputError, OSError) as error:
                fault = explain(error)
            else:
                self._carry_over(corrections, result, folder, monitor)
        self._corrections, self._folder, self._fault = corrections, result.folder, fault

    def _carry_over(self, corrections: Corrections, result: Segmentation, folder: Path, monitor: Monitor) -> None:
        try:
            if earlier := self._earlier_corrections(result, folder, monitor):
                corrections.transfer_from(earlier, monitor)
                return
        except (InputError, OSError) as error:
            # Otherwise one damaged result would keep every later one from being corrected.
            monitor.notice(f"The filters and corrections of the earlier result were not carried over. {explain(error)}")
        self._is_edited = False

    def _earlier_corrections(self, result: Segmentation, folder: Path, monitor: Monitor) -> Corrected | None:
        """The corrections of another result of the same image, if they are later than any that `folder` has."""
        if self._corrections and self._folder and self._folder.parent == folder.parent and self._folder != folder:
            shown = self._corrections.current
            supersedes = self._is_edited and shown.segmentation.box & result.box == result.box
            return shown if supersedes or not has_corrections(folder) else None
        return earlier_corrections(folder, result.image, monitor)
