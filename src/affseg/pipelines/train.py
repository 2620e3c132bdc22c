"""Training a project from start to end. The window runs this in a thread, and the command line directly."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from affseg.annotation.checks import check_labels
from affseg.annotation.painting import Painting
from affseg.annotation.voxel_classes import ClassLabels
from affseg.network.device_lock import exclusive, released
from affseg.network.devices import describe_device
from affseg.network.model import Model, ModelInfo
from affseg.network.transfer import Start, transfer
from affseg.network.unet import count_parameters
from affseg.pipelines.initial_weights import continued_network, describe_transfer, find_start, new_network
from affseg.pipelines.locks import training_lock
from affseg.pipelines.messages import describe_classes
from affseg.pipelines.project_data import COPY_LIMIT, Data, record_data
from affseg.pipelines.status import StatusWriter
from affseg.progress import Event, EventCallback, Monitor, Notice
from affseg.settings.choices import Choices
from affseg.settings.schema import Settings
from affseg.store.curves import write_class_scores
from affseg.store.project import Project
from affseg.training.briefing import brief_team, follow_writer
from affseg.training.checkpoints import Checkpoint, checkpoint_to_resume
from affseg.training.control import TrainingControl
from affseg.training.device_choice import choose_device
from affseg.training.distributed import SINGLE_PROCESS, ProcessGroup, join_process_group, own_device
from affseg.training.events import Budget, ClassesScored, Finished, LabelsRead, Paused, Started
from affseg.training.scored_run import ScoredRun
from affseg.training.trainer import Trainer
from affseg.training.training_set import Surveys, TrainingSet

_EDIT_SECONDS = 0.3
#: How to follow the advice of a label check with flags instead of a brush.
_WITHOUT_A_WINDOW = {
    "no background": "Here, --mask says where 0 is background. ",
    "blank planes": "Here, that is --sparse, with a --mask of the planes or areas that are complete. ",
    "unpainted": "Here, that is --sparse, with a --mask of where 0 is background. ",
}


@dataclass(frozen=True)
class TrainingRequest:
    data: Data
    choices: Choices
    budget: Budget
    device: str | None = None
    copy_limit: float = COPY_LIMIT
    #: Those of the training pairs that may be painted on while training runs.
    paintings: Sequence[Painting] = ()
    #: Whether to tell of flaws in the labels first. The window checks them by itself, as they are painted.
    check_labels: bool = False
    #: A model whose weights a new network starts from.
    start: Path | None = None
    #: Those that a window has open, and may change while training runs. Otherwise the project's are read.
    classes: ClassLabels | None = None


def train_project(project: Project, request: TrainingRequest, control: TrainingControl, report: EventCallback) -> Model:
    """Run the job: alone, or with the other processes that `torchrun` has started."""
    device = choose_device(own_device(request.device), Monitor(report))
    with join_process_group(device) as process_group:
        if process_group.is_main:
            return TrainingJob(project, replace(request, device=str(device)), control, report, process_group).run()
        return follow_writer(process_group, project, request.data.training, device)


class TrainingJob:
    """Between steps it takes in edits, and serves the commands of its `control`."""

    def __init__(
        self,
        project: Project,
        request: TrainingRequest,
        control: TrainingControl,
        report: EventCallback,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self._project, self._request, self._control, self._listener = project, request, control, report
        self._process_group, self._status = process_group, StatusWriter(project)
        self._monitor = Monitor(self._report, control.token)
        self._edits_due = 0.0
        #: Why no steps are being taken, if none are.
        self._resting: str | None = None
        #: Set while steps are being taken. Other threads may only `freeze` it.
        self.trainer: Trainer | None = None

    def run(self) -> Model:
        """Returns the best model. Bad input is refused before anything is written."""
        device = choose_device(self._request.device, self._monitor)
        with training_lock(self._project), exclusive(device), contextlib.ExitStack() as at_the_end:
            with (run := self._prepare(device)).kept_safe():
                at_the_end.callback(self._replace_loaded)
                try:
                    self.trainer = run.trainer
                    self._brief_team(run)
                    reason = self._train(run)
                    self._process_group.next_rate(None)
                    self._absorb_edits(run)
                    model = run.finish()
                finally:
                    self.trainer = None
            self._report(Finished(reason, run.trainer.steps, model.info.step, model.settings))
        return model

    def _prepare(self, device: torch.device) -> ScoredRun:
        project, request, monitor = self._project, self._request, self._monitor
        for painting in request.paintings:
            painting.finish_object()
            painting.take_edits()
        with released():
            surveys = Surveys(request.data.training, request.data.validation, monitor)
        classes, checkpoint = request.classes or ClassLabels(project), checkpoint_to_resume(project, monitor)
        start = find_start(project, request.start, checkpoint.info if checkpoint else None)
        raw, facts, choices = request.data.training[0].raw, surveys.facts, request.choices
        if checkpoint:
            info = continued_network(checkpoint.info, raw, facts, choices)
        else:
            # Another thread may be timing the device, and is waited for.
            with released():
                info = new_network(start, raw, facts, choices, device, request.budget)
        settings = info.settings
        project.update(choices=request.choices)
        record_data(project, request.data, monitor, request.copy_limit)
        if request.check_labels:
            self._tell_of_flaws(surveys, settings)
        held_back = project.manifest.held_back if checkpoint else None
        training_set = TrainingSet(surveys, settings, held_back, request.choices, monitor)
        training_set.add_classes(classes, checkpoint.class_cells if checkpoint else None)
        project.update(held_back=training_set.held_back)
        trainer = self._trainer(training_set.traits.added_to(info), training_set, checkpoint, start, device)
        run = ScoredRun(project, training_set, trainer, checkpoint, request.budget, monitor)
        run.is_annotating = bool(request.paintings)
        parameters = count_parameters(settings, info.channels)
        self._report(Started(settings, describe_device(device), parameters, trainer.steps))
        self._report(LabelsRead(training_set.objects, training_set.held_boxes, training_set.facts.objects_fill))
        return run

    def _trainer(
        self,
        info: ModelInfo,
        training_set: TrainingSet,
        checkpoint: Checkpoint | None,
        start: Start | None,
        device: torch.device,
    ) -> Trainer:
        if start and training_set.classes:
            info = info.model_copy(update={"classes": tuple(training_set.classes.taught.values())})
        trainer = Trainer(info, training_set.sampler, device, self._monitor, self._process_group)
        if checkpoint:
            trainer.restore(checkpoint.tensors, checkpoint.info.step)
        elif start:
            taken = transfer(start, info)
            trainer.start_from(taken.weights)
            self._monitor.notice(describe_transfer(start, taken))
        trainer.teach_classes(training_set.classes)
        return trainer

    def _brief_team(self, run: ScoredRun) -> None:
        if self._process_group.size > 1:
            brief_team(self._process_group, run.trainer, run.training_set)
            self._monitor.notice(f"{self._process_group.size} processes train together, each on patches of its own.")

    def _replace_loaded(self) -> None:
        """A model from elsewhere is kept until the project's own has been saved, so that a crash leaves one."""
        if self._project.manifest.loaded and self._project.model_path.exists():
            self._project.forget_loaded()

    def _tell_of_flaws(self, surveys: Surveys, settings: Settings) -> None:
        for finding in check_labels(surveys.training, surveys.facts, settings, self._monitor):
            number, sample, voxel = finding.places[0]
            labels = surveys.training.pairs[number].labels
            picture = f"picture {sample} of " * (labels.samples > 1)
            how = _WITHOUT_A_WINDOW.get(finding.kind, "")
            self._monitor.notice(f"{finding.text} {how}See {voxel} in {picture}{labels.name}.")

    def _train(self, run: ScoredRun) -> str:
        control = self._control
        while not (reason := run.end_reason):
            self._monitor.check()
            self._replace_loaded()
            run.focus = control.focus
            if time.monotonic() >= self._edits_due:
                self._absorb_edits(run)
            if control.wants_snapshot:
                control.wants_snapshot = False
                run.snapshot()
            is_paused, is_stopping = control.paused, control.stopping
            if is_stopping and run.trainer.steps:
                return "Stopped."
            if (is_paused or run.training_set.is_empty) and not is_stopping:
                self._rest(run, is_paused)
            else:
                self._resting = None
                with run.trainer.profile.between_steps("preview"), released():
                    control.turn.wait()
                run.advance()
        return reason

    def _rest(self, run: ScoredRun, is_paused: bool) -> None:
        """Wait a moment: for the user to resume, or to paint something to learn from."""
        reason = "paused" if is_paused else "no objects"
        if reason != self._resting:
            self._resting = reason
            run.pause()
            if is_paused:
                self._report(Paused(run.trainer.steps))
        with released():
            self._control.wait()

    def _absorb_edits(self, run: ScoredRun) -> None:
        pairs = list(self._request.data.training)
        edits = [(pairs.index(p.pair), *edit) for p in self._request.paintings for edit in p.take_edits()]
        if edits:
            run.absorb(edits, self._request.choices)
            run.trainer.info = run.training_set.traits.added_to(run.trainer.info)
        run.absorb_classes()
        self._edits_due = time.monotonic() + _EDIT_SECONDS

    def _report(self, event: Event) -> None:
        if isinstance(event, Notice | Started | Finished):
            self._project.log(event.text if isinstance(event, Notice) else repr(event))
        self._status.note(event)
        self._listener(event)
        if isinstance(event, ClassesScored) and event.is_final:
            path = write_class_scores(self._project.folder, event.confusion)
            where = f" The confusion matrix is in {path}" if event.confusion else ""
            self._monitor.notice(describe_classes(event.confusion) + where)
