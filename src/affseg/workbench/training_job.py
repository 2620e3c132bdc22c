"""Training a project from start to end. The window runs this in a thread, and the command line directly."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from affseg.annotation.painting import Painting
from affseg.errors import InputError
from affseg.network.devices import choose_device, describe_device, driver_advice
from affseg.network.model import Model, ModelInfo
from affseg.network.unet import count_parameters
from affseg.progress import Cancelled, Event, Notice, Report, Watcher
from affseg.settings.choices import Choices
from affseg.settings.defaults import choose_settings, continue_settings
from affseg.store.project import Project
from affseg.training.checkpoints import last_checkpoint
from affseg.training.events import Budget, Finished, LabelsRead, Paused, Started
from affseg.training.material import Material, Surveys
from affseg.training.run import TrainingRun
from affseg.training.trainer import Trainer
from affseg.workbench.control import TrainingControl
from affseg.workbench.data import COPY_LIMIT, Data, record_data

_EDIT_SECONDS = 0.3


@dataclass(frozen=True)
class TrainingRequest:
    data: Data
    choices: Choices
    budget: Budget
    device: str | None = None
    copy_limit: float = COPY_LIMIT
    #: Those of the training pairs that may be painted on while training runs.
    paintings: Sequence[Painting] = ()


class TrainingJob:
    def __init__(self, project: Project, request: TrainingRequest, control: TrainingControl, report: Report) -> None:
        self._project, self._request, self._control, self._listener = project, request, control, report
        self._watcher = Watcher(self._report, control.token)
        self._edits_due = 0.0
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
        except (Cancelled, InputError, KeyboardInterrupt):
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
        raw = request.data.training[0].raw
        if checkpoint := last_checkpoint(project.checkpoints, watcher):
            _check_continuable(checkpoint.info, request.data)
            settings = continue_settings(checkpoint.info.settings, surveys.facts, request.choices)
        else:
            settings = choose_settings(surveys.facts, request.choices, accelerated=device.type != "cpu")
        info = ModelInfo(
            settings=settings,
            channels=raw.channels,
            picked_channels=raw.source.channels,
            voxel_size=raw.voxel_size,
            unit=raw.unit,
        )
        project.update(choices=request.choices)
        record_data(project, request.data, watcher, request.copy_limit)
        material = Material(
            surveys, settings, project.manifest.held_back if checkpoint else None, request.choices, watcher
        )
        project.update(held_back=material.held_back)
        trainer = Trainer(info, material.sampler, device, watcher)
        run = TrainingRun(project, material, trainer, checkpoint, request.budget, watcher)
        self._report(
            Started(settings, describe_device(device), count_parameters(settings, raw.channels), trainer.steps)
        )
        run.is_annotating = bool(request.paintings)
        self._report(LabelsRead(material.facts.objects, material.held_boxes))
        return run

    def _train(self, run: TrainingRun) -> str:
        control, is_resting = self._control, False
        while not (reason := run.end_reason):
            self._watcher.check()
            if control.stopping and run.trainer.steps:
                return "Stopped."
            run.focus = control.focus
            if time.monotonic() >= self._edits_due:
                self._absorb_edits(run)
            if control.wants_snapshot:
                control.wants_snapshot = False
                run.snapshot()
            if control.paused and not control.stopping:
                if not is_resting:
                    run.pause()
                    self._report(Paused(run.trainer.steps))
                is_resting = True
                control.wait()
            else:
                is_resting = False
                control.turn.wait()
                run.advance()
        return reason

    def _absorb_edits(self, run: TrainingRun) -> None:
        pairs, started = list(self._request.data.training), time.monotonic()
        edits = [(pairs.index(p.pair), *edit) for p in self._request.paintings for edit in p.take_edits()]
        if edits:
            run.absorb(edits, self._request.choices)
        self._edits_due = started + _EDIT_SECONDS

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
