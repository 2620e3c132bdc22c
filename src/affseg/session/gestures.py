"""The user's gestures, and their one undo history. Each is carried out in the background, in its turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from psygnal import Signal

from affseg.analysis.correcting import edits
from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.gestures import Labeller, Stroke
from affseg.analysis.correcting.journal import Edit
from affseg.annotation.dots import DotEdit, DottedImage
from affseg.annotation.label_edit import LabelEdit
from affseg.annotation.painting import Painting
from affseg.errors import InputError
from affseg.geometry import Box, Shape
from affseg.inference.outline import Prompt
from affseg.pipelines.datatypes import View
from affseg.pipelines.pictures import ProjectPicture
from affseg.pipelines.project import ProjectLock, new_painting
from affseg.progress import Event, Monitor
from affseg.session.data import DataController
from affseg.session.object_editor import ObjectEditor
from affseg.session.objects import Change, ObjectController
from affseg.session.outlining import OutlineController
from affseg.session.training import TrainingController
from affseg.store.image import Image
from affseg.store.project import Project, Role
from affseg.text import counted


@dataclass(frozen=True)
class LabelledObject:
    """The object that a gesture has painted or outlined, which the next one may continue."""

    sample: int
    label: int
    prompt: Prompt | None = None


@dataclass(frozen=True)
class Step(Event):
    """One step of the history: a change to a picture's labels, an edit that is stored with its result, or both.

    Or it is a change to the picture's dots.
    """

    name: str
    picture: ProjectPicture
    labels: LabelEdit | None = None
    edit: Edit | None = None
    made: LabelledObject | None = None
    dots: DotEdit | None = None


@dataclass(frozen=True)
class _PaintingMade(Event):
    picture: ProjectPicture
    painting: Painting


@dataclass(frozen=True)
class _Stepped(Event):
    """The last step has been undone, or the next redone. One that no longer applies leaves the history."""

    is_undo: bool
    applies: bool


#: Writes labels, given the object that the gesture before it made.
Labelling = Callable[[Labeller, LabelledObject | None, Monitor], LabelledObject | None]
#: Makes an edit of the result, as it is without the labels.
ResultEdit = Callable[[Corrected, Monitor], Edit]


class GestureController:
    """The commands act on the current picture, and on the objects that are shown when they are called."""

    #: A `Step` has been made, undone or redone.
    stepped = Signal(Step)

    def __init__(
        self,
        project: Project,
        lock: ProjectLock,
        data: DataController,
        training: TrainingController,
        objects: ObjectController,
        outlining: OutlineController,
    ) -> None:
        self._project = project
        self._lock = lock
        self._data = data
        self._training = training
        self._objects = objects
        self._outlining = outlining
        self._done: list[Step] = []
        self._undone: list[Step] = []
        #: Whether a gesture starts training.
        self.starts_training = True
        objects.job.on(_PaintingMade, lambda event: data.set_painting(event.picture, event.painting))
        objects.job.on(Step, self._take_step)
        objects.job.on(_Stepped, self._move_in_history)

    @property
    def to_undo(self) -> Step | None:
        return self._done[-1] if self._done else None

    @property
    def to_redo(self) -> Step | None:
        return self._undone[-1] if self._undone else None

    def set_starts_training(self, is_on: bool) -> None:
        self.starts_training = is_on

    def outline(self, place: View) -> None:
        """Outline the object at a clicked voxel, or in a dragged box."""
        prompt = Prompt(inside=(place.box.start,)) if place.box.size == 1 else Prompt(box=place.box)
        outline = self._outlining.function()

        def labelling(labeller: Labeller, _: object, monitor: Monitor) -> LabelledObject:
            if place.box.size == 1 and labeller.painted_id(place.sample, place.box):
                raise InputError("You have labelled this object already. Shift-click refines the last outline.")
            found = outline(labeller.painting, place.sample, prompt, monitor)
            return LabelledObject(place.sample, labeller.add_outline(found.mask, found.box, place.sample), prompt)

        self.do("outline", labelling)

    def refine_outline(self, sample: int, point: Shape) -> None:
        """Outline the last object again: without `point` if that lies in it, and else with it."""
        outline = self._outlining.function()

        def labelling(labeller: Labeller, last: LabelledObject | None, monitor: Monitor) -> LabelledObject:
            if not (last and last.prompt and last.sample == sample):
                raise InputError("Shift-click refines the object that you have just outlined. Outline one first.")
            before = last.prompt
            if labeller.painted_id(sample, Box.of_voxel(point)) == last.label:
                prompt = replace(before, outside=(*before.outside, point))
            else:
                prompt = replace(before, inside=(*before.inside, point))
            labeller.remove_labelled(last.label, sample, before.box or Box.of_voxel(before.inside[0]))
            found = outline(labeller.painting, sample, prompt, monitor)
            return LabelledObject(sample, labeller.add_outline(found.mask, found.box, sample), prompt)

        self.do("refine the outline", labelling)

    def confirm(self, place: View) -> None:
        self.do("right", lambda labeller, *_: labeller.confirm(place.sample, place.box))

    def reject(self, sample: int, point: Shape) -> None:
        self.do("not an object", lambda labeller, *_: labeller.reject(sample, point))

    def merge(self, sample: int, points: Sequence[Shape]) -> None:
        self.do("merge", lambda labeller, *_: labeller.merge(sample, points))

    def split(self, sample: int, points: Sequence[Shape]) -> None:
        self.do("split", lambda labeller, *_: labeller.split(sample, points))

    def brush(self, stroke: Stroke, *, continues: bool = False) -> None:
        """With `continues`, the stroke belongs to the object of the gesture before it, wherever it starts."""

        def labelling(labeller: Labeller, last: LabelledObject | None, _: Monitor) -> LabelledObject:
            continuing = last.label if continues and last and last.sample == stroke.sample else 0
            return LabelledObject(stroke.sample, labeller.brush(stroke, continuing=continuing))

        self.do("brush", labelling)

    def erase(self, stroke: Stroke) -> None:
        self.do("erase", lambda labeller, *_: labeller.erase(stroke))

    def mark_background(self, stroke: Stroke) -> None:
        self.do("background", lambda labeller, *_: labeller.mark_background(stroke))

    def complete(self, place: View) -> None:
        self.do("box is complete", lambda labeller, *_: labeller.complete(place.sample, place.box))

    def discard_corrections(self) -> None:
        """Show what the network has found. The labels go on teaching."""
        self.do("discard corrections", lambda labeller, *_: labeller.unpin_all(), lambda *_: edits.discard_all())

    def start_labelling(self) -> None:
        """Give the picture labels of its own, and learn from them, before any object is drawn: for marks of classes."""
        if picture := self._data.current:
            self._data.set_role([picture], picture.chosen_role or Role.LEARN)
            self.do("", lambda *_: None)

    def do(self, name: str, labelling: Labelling | None = None, make_edit: ResultEdit | None = None) -> None:
        """Queue one step, which is made wholly or not at all."""
        (picture, image), shown = self._begin(), self._objects.shown

        def prepare() -> Change:
            open_painting, previous = self._painting_opener(picture, image), self.to_undo
            last = previous.made if previous and previous.picture is picture else None

            def change(editor: ObjectEditor, monitor: Monitor) -> None:
                if not labelling:
                    monitor.report(Step(name, picture, edit=make_edit and editor.edit_result(make_edit, monitor)))
                    return
                painting = open_painting(monitor)

                def objects() -> Corrected | None:
                    return shown and editor.objects_of(shown.segmentation, painting, monitor)

                labels = LabelEdit(painting)
                objects()
                look_alikes = editor.look_alikes
                try:
                    made = labelling(Labeller(labels, objects, monitor), last, monitor)
                    edit = make_edit and editor.edit_result(make_edit, monitor)
                except BaseException:
                    labels.undo()
                    raise
                if edit or not labels.is_empty:
                    monitor.report(Step(name, picture, labels, edit, made))
                if objects() and (more := editor.look_alikes - look_alikes) > 0:
                    monitor.notice(f"{counted(more, 'look-alike')} went too. Outline brings one back.")

            return change

        self._objects.change(prepare)

    def do_to_dots(self, name: str, make_edit: Callable[[DottedImage, Monitor], DotEdit | None]) -> None:
        """Queue one step that changes the dots."""
        picture, image = self._begin()

        def prepare() -> Change:
            open_painting, labels = self._painting_opener(picture, image), self._data.dots

            def change(_: ObjectEditor, monitor: Monitor) -> None:
                dotted = labels.on(open_painting(monitor).pair)
                if dotted and (edit := make_edit(dotted, monitor)):
                    monitor.report(Step(name, picture, dots=edit))

            return change

        self._objects.change(prepare)

    def undo(self) -> None:
        self._objects.change(lambda: self._prepare_move(self.to_undo, is_undo=True))

    def redo(self) -> None:
        self._objects.change(lambda: self._prepare_move(self.to_redo, is_undo=False))

    def _begin(self) -> tuple[ProjectPicture, Image]:
        picture = self._data.current
        if not (picture and picture.image):
            raise InputError("Open an image first.")
        self._lock.take()
        return picture, picture.image

    def _painting_opener(self, picture: ProjectPicture, image: Image) -> Callable[[Monitor], Painting]:
        """For a job: gives the painting that the picture has now, or makes one."""
        project, pair, existing = self._project, picture.pair, picture.painting

        def open_painting(monitor: Monitor) -> Painting:
            painting = existing or new_painting(project, image, pair, monitor)
            monitor.report(_PaintingMade(picture, painting))
            return painting

        return open_painting

    def _prepare_move(self, step: Step | None, *, is_undo: bool) -> Change | None:
        if step is None:
            return None
        voxels = step.labels if step.labels and step.labels.painting is step.picture.painting else None
        labels = step.dots if step.dots and step.dots.dotted is step.picture.dots else voxels

        def change(editor: ObjectEditor, monitor: Monitor) -> None:
            is_edit_moved = step.edit is not None and (editor.undo_edit if is_undo else editor.redo_edit)(step.edit)
            if labels:
                (labels.undo if is_undo else labels.redo)()
            elif not is_edit_moved:
                monitor.notice(f"'{step.name.capitalize()}' was done to another result, and stays with that.")
            monitor.report(_Stepped(is_undo, applies=bool(labels or is_edit_moved)))

        return change

    def _take_step(self, step: Step) -> None:
        self._done.append(step)
        self._undone.clear()
        self._announce(step)
        if (step.labels or step.dots) and self.starts_training and step.picture.role is Role.LEARN:
            self._training.learn_from_gesture()

    def _move_in_history(self, event: _Stepped) -> None:
        source, target = (self._done, self._undone) if event.is_undo else (self._undone, self._done)
        step = source.pop()
        if event.applies:
            target.append(step)
            self._announce(step)

    def _announce(self, step: Step) -> None:
        if step.picture.painting:
            self._data.set_painting(step.picture, step.picture.painting)
        self._training.follow_kind_of_labels()
        self.stepped.emit(step)
