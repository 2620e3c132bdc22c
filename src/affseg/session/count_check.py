"""Checking the count: leading the user through random boxes with a frozen model, and keeping the statement."""

import datetime
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from psygnal import Signal

from affseg.analysis.correcting.gestures import Labeller
from affseg.analysis.count_check.tally import Tally, join_sections, tally_box
from affseg.annotation.painting import Known
from affseg.errors import InputError, explain
from affseg.geometry import Shape
from affseg.inference.result import MODEL, Segmentation
from affseg.pipelines import count_check
from affseg.pipelines.count_check import CountCheck, Place
from affseg.pipelines.datatypes import View
from affseg.progress import Event, Monitor
from affseg.session.data import DataController
from affseg.session.first_guess import FirstGuessController
from affseg.session.gestures import GestureController, Step
from affseg.session.jobs import Ended, Job, JobQueue, Policy
from affseg.session.model import ModelController, ModelSource
from affseg.session.objects import ObjectController, Showing
from affseg.session.preview import PreviewController
from affseg.session.training import TrainingController
from affseg.settings.choices import THRESHOLD
from affseg.store.project import Project
from affseg.store.records import NewerFormat

#: In the place of the identity of weights that are being trained, or have been set aside.
_UNCHECKED = "unchecked"
_STEP = "box is right"
_ENOUGH = "That is enough boxes. Count whole pictures under Results. More training needs a new check."
_POOR = "Too much is wrong. Press Train to learn from these boxes, then check again."


@dataclass(frozen=True)
class _Tallied(Event):
    place: Place
    tally: Tally


@dataclass(frozen=True)
class _Segmented:
    place: Place
    segmentation: Segmentation


class CountCheckController:
    """While a check is active, `sync` takes it on: it waits for training to stop, plans, and shows each box in turn."""

    #: `is_active`, `view` or the `statement`.
    changed = Signal()
    #: `view` is a box that the user is to be taken to.
    box_shown = Signal()
    #: The check has ended by itself, for this reason.
    ended = Signal(str)

    def __init__(
        self,
        project: Project,
        jobs: JobQueue,
        data: DataController,
        first_guess: FirstGuessController,
        model: ModelController,
        training: TrainingController,
        preview: PreviewController,
        objects: ObjectController,
        gestures: GestureController,
    ) -> None:
        self._project = project
        self._data = data
        self._first_guess = first_guess
        self._model = model
        self._training = training
        self._preview = preview
        self._objects = objects
        self._gestures = gestures
        #: Draws the boxes.
        self.rng = np.random.default_rng()
        self.is_active = False
        #: The check under way, or else the latest.
        self.check: CountCheck | None = None
        #: The box that the user is to correct now.
        self.view: View | None = None
        self._saved: CountCheck | None = None
        self._newer_format: str | None = None
        self._is_planned = self._is_confirming = False
        #: Whether the user has asked for more boxes than are needed, and so says when to end.
        self._is_open_ended = False
        #: The box on screen, and the one that has been outlined last, which may be the one after it.
        self._segmentation: Segmentation | None = None
        self._segmented: _Segmented | None = None
        self._showing_before = objects.showing
        #: The identity of the model in use, and what that was found from.
        self._identity: str | None = None
        self._identified: object = None
        #: The steps of the history that have confirmed a box, each with the check as it was after it.
        self._steps: list[tuple[Step, CountCheck]] = []
        self._awaits_step = False
        self.plan_job: Job[CountCheck] = Job(jobs, "plan-check", self._take_plan, needs_torch=True)
        self.box_job: Job[_Segmented] = Job(jobs, "check-box", self._take_box, needs_torch=True)
        self.identify_job: Job[str] = Job(jobs, "identify-model", self._take_identity, needs_torch=True)
        self.read_job: Job[CountCheck | None] = Job(jobs, "read-check", self._take_stored)
        self.save_job: Job[None] = Job(jobs, "save-check", policy=Policy.COALESCE)
        for job in (self.plan_job, self.box_job, self.identify_job):
            job.ended.connect(self._leave_on_failure)
        self.read_job.ended.connect(self._note_newer_format)
        objects.job.on(_Tallied, self._take_tally)
        gestures.stepped.connect(self._follow_history)
        first_guess.method_changed.connect(self._drop_boxes)
        training.started_over.connect(lambda: self._take_identity(_UNCHECKED))
        self.read_job.start(lambda _: count_check.read_check(project))

    @property
    def blocker(self) -> str | None:
        """Why no check can be started now."""
        if self._training.other_trainer:
            return self._training.blocker
        if not self._data.image:
            return "Open an image first."
        if self._data.has_dots and not self._data.has_objects:
            return "The check is of outlines, and this project has dots alone."
        has_model = self._model.can_segment or self._training.is_running
        return self._newer_format or (None if has_model else "There are no outlines to check yet.")

    @property
    def is_stale(self) -> bool:
        """Whether the model in use, or its watershed, is another than the one that was checked."""
        return bool(self.check and self._identity and self._identity != self.check.model)

    @property
    def can_go_on(self) -> bool:
        """Whether `start` would add boxes to the latest check."""
        check = self.check
        if not (check and check.next_place and check.model == self._identity):
            return False
        return check.pictures == count_check.key_of_pictures(self._data.pictures)

    @property
    def statement(self) -> str:
        """What the latest check has found. It is empty until the model is known, which may be another by now."""
        check = self.check
        return check.describe(is_stale=self.is_stale) if check and check.tallies and self._identity else ""

    @property
    def can_confirm(self) -> bool:
        """Whether the objects on screen are those of the box."""
        shown = self._objects.shown
        return bool(shown and shown.segmentation is self._segmentation and not self._is_confirming)

    def start(self) -> None:
        """Stop training, and begin a check; or go on with the latest, if the model and the pictures are the same."""
        if reason := self.blocker:
            raise InputError(reason)
        if not self.is_active:
            self._training.hold(True)
            self._showing_before = self._objects.showing
            self._is_open_ended = bool(self.check and self.can_go_on and self.check.estimate.is_enough)
            self.is_active, self._is_planned = True, False
            self.changed.emit()

    def confirm(self) -> None:
        """The box is right as it is shown. That is one step of the history, and marks the box as complete."""
        check = self.check
        if not (self.can_confirm and check and (place := check.next_place)):
            raise InputError("The box and its outlines are not on screen.")

        def labelling(labeller: Labeller, _: object, monitor: Monitor) -> None:
            monitor.report(_Tallied(place, _tally_and_label(labeller, place, check.extent)))

        self._gestures.do(_STEP, labelling)
        self._is_confirming = True

    def return_to_box(self) -> None:
        """Show the box again, after the user has looked at something else."""
        image = self._data.image
        if self.view and image and image.is_same_image(self.view.image):
            self._objects.show(Showing.LIVE)
            self.box_shown.emit()
        else:
            self._drop_boxes()

    def leave(self) -> None:
        """End the check. The next gesture may start training again, from the checked boxes too."""
        if not self.is_active:
            return
        self.is_active = False
        self.plan_job.discard()
        self._drop_boxes()
        # A check that has come to no box does not take the place of the last.
        if not self._is_confirming:
            self.check = self._saved
        self._preview.hold(None)
        self._objects.show(self._showing_before)
        self._training.hold(False)
        self.changed.emit()

    def sync(self) -> None:
        """Find out whether the model has changed, and take an active check one step further."""
        if self._is_confirming and not self._objects.is_busy:
            self._is_confirming = self._awaits_step = False
            self.changed.emit()
        if self.check or self.is_active:
            self._identify()
        if not self.is_active:
            return
        is_training = self._training.is_running and not self._training.control.stopping
        if is_training or (self._is_planned and self.is_stale):
            self._end("The check has ended, since the model or its watershed has changed.")
        elif not (self._is_waiting or self.view):
            try:
                self._advance()
            except (InputError, OSError) as error:
                self._end(explain(error))

    @property
    def _source(self) -> ModelSource:
        """The model that is checked. Only labels from another program hold for one picture alone."""
        source = self._model.source_for_any_image
        return source if source.settings else self._model.source

    @property
    def _is_model_coming(self) -> bool:
        return any(job.is_running for job in (self._first_guess.job, self._model.load_job, self._model.import_job))

    @property
    def _is_waiting(self) -> bool:
        jobs = self._training.job, self.read_job, self.identify_job, self.plan_job
        return self._is_confirming or self._is_model_coming or any(job.is_running for job in jobs)

    def _identify(self) -> None:
        source = self._source
        state = source.loaded, source.is_live, source.choices
        if state == self._identified or self._is_model_coming or not source.settings:
            return
        self._identified = state
        if source.is_live:
            self.identify_job.discard()
            self._take_identity(_UNCHECKED)
        else:
            self.identify_job.start(lambda _: source.require().identity)

    def _advance(self) -> None:
        if reason := self.blocker:
            raise InputError(reason)
        self._is_planned = self._is_planned or self.can_go_on
        if not (self._is_planned and self.check):
            self._plan()
        elif (estimate := self.check.estimate).is_enough and not self._is_open_ended:
            self._end(_POOR if estimate.is_poor else _ENOUGH)
        elif not (place := self.check.next_place):
            advice = "" if estimate.is_enough else " To learn more, open more pictures and check again."
            self._end(f"That was the last box.{advice}")
        elif not self.can_go_on or place.picture >= len(self._data.pictures):
            self._end("The check has ended, since the list of pictures has changed.")
        elif (picture := self._data.pictures[place.picture]) is not self._data.current:
            # A first guess is fitted to the picture before the next turn.
            self._drop_boxes()
            self._data.show(picture)
        elif self._segmented and self._segmented.place is place:
            self._show_box(self.check, self._segmented)
        elif not self.box_job.is_running:
            self._segment(place, self.check.extent)

    def _segment(self, place: Place, extent: Shape) -> None:
        source, image = self._model.source, self._data.pictures[place.picture].open()
        self.box_job.start(
            lambda monitor: _Segmented(
                place, count_check.segment_place(source.require(), image, place, extent, monitor)
            )
        )

    def _show_box(self, check: CountCheck, box: _Segmented) -> None:
        place, self._segmentation = box.place, box.segmentation
        self.view = View(box.segmentation.image, place.sample, place.box)
        self._preview.hold(box.segmentation)
        self._objects.show(Showing.LIVE)
        self.box_shown.emit()
        self.changed.emit()
        # The box after it is outlined while the user looks at this one.
        for following in check.places[len(check.tallies) + 1 :][:1]:
            if following.picture == place.picture:
                self._segment(following, check.extent)

    def _plan(self) -> None:
        data, source, identity, rng = self._data, self._model.source, self._identity, self.rng
        image, key, has_learned = data.image, count_check.key_of_pictures(data.pictures), self._model.is_ready
        is_for_any = self._model.source_for_any_image.settings is not None
        pictures = {n: replace(each) for n, each in enumerate(data.pictures) if is_for_any or each is data.current}
        if not (image and identity):
            raise InputError("There are no outlines to check yet.")
        plan = partial(count_check.plan_places, image=image, pictures=pictures, rng=rng, has_learned=has_learned)

        def work(monitor: Monitor) -> CountCheck:
            extent, places = plan(source.require(), monitor=monitor)
            return CountCheck(model=identity, pictures=key, date=datetime.date.today(), extent=extent, places=places)

        self.plan_job.start(work)

    def _take_plan(self, check: CountCheck) -> None:
        self.check, self._is_planned, self._is_open_ended = check, True, False
        self.changed.emit()

    def _take_box(self, box: _Segmented) -> None:
        self._segmented = box

    def _drop_boxes(self) -> None:
        self.box_job.discard()
        self.view = self._segmentation = self._segmented = None

    def _take_tally(self, event: _Tallied) -> None:
        # An undo that was queued before it may have gone back to an earlier box.
        if self.check and self.check.next_place is event.place:
            self._awaits_step = True
            self._keep(self.check.with_tallies([*self.check.tallies, event.tally]))

    def _follow_history(self, step: Step) -> None:
        """Undoing a box takes its tally back, and an active check returns to it. Redoing it counts it again."""
        after = next((check for known, check in self._steps if known is step), None)
        if self._awaits_step and self.check and step.name == _STEP and not after:
            self._awaits_step = False
            self._steps.append((step, self.check))
        elif after and self.check and after.places is self.check.places:
            self._keep(after.with_tallies(after.tallies[:-1]) if step is self._gestures.to_redo else after)

    def _keep(self, check: CountCheck) -> None:
        self.check = self._saved = check
        self.view = self._segmentation = None
        project = self._project
        self.save_job.start(lambda _: count_check.write_check(project, check))
        self.changed.emit()

    def _take_stored(self, check: CountCheck | None) -> None:
        self.check = self._saved = check

    def _take_identity(self, identity: str) -> None:
        self._identity = identity
        self.changed.emit()

    def _note_newer_format(self, event: Ended) -> None:
        if isinstance(event.exception, NewerFormat):
            self._newer_format = event.error

    def _leave_on_failure(self, event: Ended) -> None:
        if event.exception:
            self.leave()

    def _end(self, reason: str) -> None:
        self.leave()
        self.ended.emit(reason)


def identities_of(result: Segmentation, source: ModelSource, for_any_image: ModelSource) -> set[str]:
    """The identities of the model that made a stored `result`. Loads torch.

    `source` is the model in use. A first guess is checked as `for_any_image`, before it is fitted to each picture.
    """
    from affseg.inference.own_model import OwnModel
    from affseg.network.devices import CPU
    from affseg.network.model import load_model
    from affseg.pipelines.segment_interactive import is_result_of

    threshold, in_use = result.settings.segment.threshold, source.get()
    identities = set()
    if result.folder and (result.folder / MODEL).is_file():
        identities.add(OwnModel(load_model(result.folder / MODEL, CPU).adjusted({THRESHOLD: threshold})).identity)
        is_in_use = in_use is not None and in_use.identity in identities
    else:
        # Only a network of ours is stored with its result.
        is_alike = in_use is not None and not in_use.own_model and source.threshold == threshold
        is_in_use = is_alike and is_result_of(source.without_threshold().require(), result)
    return identities | {model.identity for model in (in_use, for_any_image.get()) if model and is_in_use}


def _tally_and_label(labeller: Labeller, place: Place, extent: Shape) -> Tally:
    """Compare the objects on screen with the model's own, and then write them as labels."""
    objects = labeller.objects_over(place.sample, place.box)
    region = objects.segmentation.box
    predicted, true = objects.segmentation.objects.read(), objects.objects.read()
    is_section = labeller.painting.read(region, place.sample)[1] == Known.SECTION
    if is_section.any():
        true = join_sections(true, predicted, is_section, extent)
        # The other planes of what was drawn on one must not be learned as background.
        labeller.confirm(place.sample, place.box)
    else:
        labeller.complete(place.sample, place.box)
    return tally_box(predicted, true, place.box.shift(-a for a in region.start))
