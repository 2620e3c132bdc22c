"""Training a project from start to end. The window runs this in a thread, and the command line directly."""

from dataclasses import dataclass

from affseg.errors import InputError
from affseg.network.devices import choose_device, describe_device, driver_advice
from affseg.network.model import Model, ModelInfo
from affseg.network.unet import count_parameters
from affseg.progress import Cancelled, Event, Notice, Report, Watcher
from affseg.settings.choices import Choices
from affseg.settings.defaults import choose_settings, continue_settings
from affseg.store.project import Project
from affseg.training.checkpoints import last_checkpoint
from affseg.training.events import Budget, Finished, Paused, Started
from affseg.training.material import Material, Surveys
from affseg.training.run import TrainingRun
from affseg.training.trainer import Trainer
from affseg.workbench.control import TrainingControl
from affseg.workbench.data import COPY_LIMIT, Data, record_data


@dataclass(frozen=True)
class TrainingRequest:
    data: Data
    choices: Choices
    budget: Budget
    device: str | None = None
    copy_limit: float = COPY_LIMIT


class TrainingJob:
    def __init__(self, project: Project, request: TrainingRequest, control: TrainingControl, report: Report) -> None:
        self._project, self._request, self._control, self._listener = project, request, control, report
        self._watcher = Watcher(self._report, control.token)
        #: Set while steps are being taken. Other threads may only `freeze` it.
        self.trainer: Trainer | None = None

    def run(self) -> Model:
        """Returns the best model. Bad input is refused before anything is written."""
        run = self._prepare()
        try:
            self.trainer = run.trainer
            reason = self._train(run)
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
        earlier_cells = project.manifest.held_back if checkpoint else None
        material = Material(surveys, settings, earlier_cells, request.choices, watcher)
        record_data(project, request.data, watcher, request.copy_limit)
        project.update(choices=request.choices, held_back=material.held_back)
        trainer = Trainer(info, material.sampler, device, watcher)
        run = TrainingRun(project, material, trainer, checkpoint, request.budget, watcher)
        self._report(
            Started(settings, describe_device(device), count_parameters(settings, raw.channels), trainer.steps)
        )
        return run

    def _train(self, run: TrainingRun) -> str:
        control, is_resting = self._control, False
        while not (reason := run.end_reason):
            self._watcher.check()
            if control.stopping and run.trainer.steps:
                return "Stopped."
            run.focus = control.focus
            if control.wants_snapshot:
                control.wants_snapshot = False
                run.snapshot()
            if control.paused and not control.stopping:
                if not is_resting:
                    run.save()
                    self._report(Paused(run.trainer.steps))
                is_resting = True
                control.wait()
            else:
                is_resting = False
                run.advance()
        return reason

    def _report(self, event: Event) -> None:
        if isinstance(event, Notice | Started | Finished):
            self._project.log(event.text if isinstance(event, Notice) else repr(event))
        self._listener(event)


def _check_continuable(trained: ModelInfo, data: Data) -> None:
    raw = data.training[0].raw
    if (raw.channels, len(raw.shape)) != (trained.channels, len(trained.voxel_size)):
        raise InputError(
            f"This project's network was trained on {len(trained.voxel_size)}D images with {trained.channels} "
            f"channel(s), but {raw.name} is {raw.describe()}. Start a new project for it."
        )
