"""Training a project from start to end. The window runs this in a thread, and the command line directly."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

from affseg.annotation.checks import check_labels
from affseg.annotation.painting import Painting
from affseg.errors import InputError
from affseg.network.devices import choose_device, describe_device, driver_advice
from affseg.network.model import Model, ModelInfo
from affseg.network.unet import count_parameters
from affseg.progress import Event, Notice, Report, Watcher
from affseg.settings.choices import Choices
from affseg.settings.defaults import DataFacts, choose_settings, continue_settings
from affseg.settings.schema import Settings
from affseg.store.project import Project
from affseg.training.checkpoints import Checkpoint, last_checkpoint
from affseg.training.events import Budget, Finished, LabelsRead, Paused, Started
from affseg.training.material import Material, Surveys
from affseg.training.run import TrainingRun
from affseg.training.trainer import Trainer
from affseg.workbench.control import TrainingControl
from affseg.workbench.data import COPY_LIMIT, Data, record_data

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


class TrainingJob:
    def __init__(self, project: Project, request: TrainingRequest, control: TrainingControl, report: Report) -> None:
        self._project, self._request, self._control, self._listener = project, request, control, report
        self._watcher = Watcher(self._report, control.token)
        self._edits_due = 0.0
        #: Why no steps are being taken, if none are.
        self._resting: str | None = None
        #: Set while steps are being taken. Other threads may only `freeze` it.
        self.trainer: Trainer | None = None

    def run(self) -> Model:
        """Returns the best model. Bad input is refused before anything is written."""
        run = self._prepare()
        try:
            self.trainer = run.trainer
            reason = self._train(run)
            self._absorb_edits(run)
            model = run.finish()
        except BaseException:
            # Whatever went wrong, what has been learned is kept if it can be, and it is the first error that is told.
            with contextlib.suppress(Exception):
                run.save()
            raise
        finally:
            self.trainer = None
            run.close()
        self._report(Finished(reason, run.trainer.steps, model.info.step, model.settings))
        return model

    def _prepare(self) -> TrainingRun:
        project, request, watcher = self._project, self._request, self._watcher
        device = choose_device(request.device)
        if advice := driver_advice():
            watcher.notice(advice)
        for painting in request.paintings:
            painting.finish_object()
            painting.take_edits()
        surveys = Surveys(request.data.training, request.data.validation, watcher)
        checkpoint = last_checkpoint(project.checkpoints, watcher)
        info = self._model_info(surveys.facts, checkpoint, accelerated=device.type != "cpu")
        settings = info.settings
        project.update(choices=request.choices)
        record_data(project, request.data, watcher, request.copy_limit)
        if request.check_labels:
            self._tell_of_flaws(surveys, settings)
        held_back = project.manifest.held_back if checkpoint else None
        material = Material(surveys, settings, held_back, request.choices, watcher)
        project.update(held_back=material.held_back)
        trainer = Trainer(info, material.sampler, device, watcher)
        run = TrainingRun(project, material, trainer, checkpoint, request.budget, watcher)
        run.is_annotating = bool(request.paintings)
        parameters = count_parameters(settings, info.channels)
        self._report(Started(settings, describe_device(device), parameters, trainer.steps))
        self._report(LabelsRead(material.objects, material.held_boxes))
        return run

    def _model_info(self, facts: DataFacts, checkpoint: Checkpoint | None, *, accelerated: bool) -> ModelInfo:
        data, choices = self._request.data, self._request.choices
        if checkpoint:
            _check_continuable(checkpoint.info, data)
            settings = continue_settings(checkpoint.info.settings, facts, choices)
        else:
            settings = choose_settings(facts, choices, accelerated=accelerated, seconds=self._request.budget.seconds)
        raw = data.training[0].raw
        return ModelInfo(
            settings=settings,
            channels=raw.channels,
            picked_channels=raw.source.channels,
            voxel_size=raw.voxel_size,
            unit=raw.unit,
        )

    def _tell_of_flaws(self, surveys: Surveys, settings: Settings) -> None:
        for finding in check_labels(surveys.training, surveys.facts, settings, self._watcher):
            number, sample, voxel = finding.places[0]
            labels = surveys.training.pairs[number].labels
            picture = f"picture {sample} of " * (labels.samples > 1)
            how = _WITHOUT_A_WINDOW.get(finding.kind, "")
            self._watcher.notice(f"{finding.text} {how}See {voxel} in {picture}{labels.name}.")

    def _train(self, run: TrainingRun) -> str:
        control = self._control
        while not (reason := run.end_reason):
            self._watcher.check()
            run.focus = control.focus
            if time.monotonic() >= self._edits_due:
                self._absorb_edits(run)
            if control.wants_snapshot:
                control.wants_snapshot = False
                run.snapshot()
            is_paused, is_stopping = control.paused, control.stopping
            if is_stopping and run.trainer.steps:
                return "Stopped."
            if (is_paused or run.material.is_empty) and not is_stopping:
                self._rest(run, is_paused)
            else:
                self._resting = None
                with run.trainer.profile.between_steps("preview"):
                    control.turn.wait()
                run.advance()
        return reason

    def _rest(self, run: TrainingRun, is_paused: bool) -> None:
        """Wait a moment: for the user to resume, or to paint something to learn from."""
        reason = "paused" if is_paused else "no objects"
        if reason != self._resting:
            self._resting = reason
            run.pause()
            if is_paused:
                self._report(Paused(run.trainer.steps))
        self._control.wait()

    def _absorb_edits(self, run: TrainingRun) -> None:
        pairs = list(self._request.data.training)
        edits = [(pairs.index(p.pair), *edit) for p in self._request.paintings for edit in p.take_edits()]
        if edits:
            run.absorb(edits, self._request.choices)
        self._edits_due = time.monotonic() + _EDIT_SECONDS

    def _report(self, event: Event) -> None:
        if isinstance(event, Notice | Started | Finished):
            self._project.log(event.text if isinstance(event, Notice) else repr(event))
        self._listener(event)


def _check_continuable(trained: ModelInfo, data: Data) -> None:
    raw = data.training[0].raw
    if (raw.channels, len(raw.shape)) != (trained.channels, len(trained.voxel_size)):
        raise InputError(
            f"This project's network was trained on {len(trained.voxel_size)}D images with {trained.channels} "
            f"channel(s), but {raw.name} is {raw.describe()}. Start training over, or use a new project."
        )
