"""The model in use: the one being trained, the last that was loaded, or the first guess. Also loading and export."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from psygnal import Signal

from affseg.errors import InputError, explain
from affseg.inference.affinity_format import NO_HINTS, AffinityHints, NeedsOffsets
from affseg.inference.predictor import LoadedModel
from affseg.network.exchange.package import NeedsTrust
from affseg.pipelines.models import ModelWord, open_model
from affseg.pipelines.project import (
    ProjectLock,
    StartingPoint,
    back_up_loaded_model,
    model_name,
    restore_loaded_model,
    starting_point,
    training_lock,
)
from affseg.progress import Monitor
from affseg.session.first_guess import FirstGuessController
from affseg.session.jobs import Job, JobQueue
from affseg.session.settings import UserSettings
from affseg.settings.choices import THRESHOLD, Choices, watershed_choices
from affseg.settings.schema import Settings
from affseg.store import recent
from affseg.store.project import LoadedRecord, Project
from affseg.training.control import LiveWeights, TrainingControl

if TYPE_CHECKING:
    from affseg.network.model import Model, ModelInfo

#: Until this step the network outlines only noise.
_FIRST_USEFUL_STEP = 15


@dataclass(frozen=True)
class ModelSource:
    """Where the model in use comes from, for a job to hold. Only `get` and `require` need torch."""

    loaded: LoadedModel | None = None
    #: Of a running training, whose weights come before the loaded ones.
    control: TrainingControl | None = None
    #: The user's watershed settings.
    choices: Choices = field(default_factory=dict)
    device: str | None = None

    @property
    def settings(self) -> Settings | None:
        """The model's own settings, without the user's choices. None while there is no model."""
        model = self._live or self.loaded
        return model.settings if model else None

    @property
    def can_segment(self) -> bool:
        return self._info.can_segment if self._info else self.settings is not None

    @property
    def can_count(self) -> bool:
        return bool(self._info and self._info.can_count)

    @property
    def is_live(self) -> bool:
        """Whether the weights are those of a running training."""
        return self._live is not None

    @property
    def threshold(self) -> float | None:
        settings = self.settings
        return self.choices.get(THRESHOLD, settings.segment.threshold if settings else None)

    @property
    def version(self) -> object:
        """Changes whenever the model's fragments would. None while there is no model."""
        live = self._live
        weights = live.steps if live else self.loaded
        return (weights, self.without_threshold().choices, self.device) if weights else None

    def without_threshold(self) -> ModelSource:
        return replace(self, choices={key: value for key, value in self.choices.items() if key != THRESHOLD})

    def get(self) -> LoadedModel | None:
        """A frozen model on the user's device, with their watershed settings."""
        from affseg.inference.own_model import OwnModel
        from affseg.pipelines.devices import choose_device

        live = self._live
        model = OwnModel(live.freeze()) if live else self.loaded
        return model.adjusted(self.choices, choose_device(self.device)) if model else None

    def require(self) -> LoadedModel:
        if model := self.get():
            return model
        raise InputError("There is no model yet. Train one, or load one from the Project menu.")

    @property
    def _info(self) -> ModelInfo | None:
        model = self._live or (self.loaded.own_model if self.loaded else None)
        return model.info if model else None

    @property
    def _live(self) -> LiveWeights | None:
        live = self.control.live if self.control else None
        return live if live and live.steps >= _FIRST_USEFUL_STEP else None


@dataclass(frozen=True)
class ModelFile:
    """A model to load, with all that the user has said about it so far."""

    path: Path
    trust: bool = False
    hints: AffinityHints = NO_HINTS


class ModelController:
    #: A `LoadedModel` has been read from a file.
    loaded = Signal(object)
    #: A `ModelFile` cannot be loaded until the user answers a `NeedsTrust` or `NeedsOffsets`.
    question_raised = Signal(ModelFile, InputError)

    def __init__(
        self,
        project: Project,
        lock: ProjectLock,
        jobs: JobQueue,
        settings: UserSettings,
        first_guess: FirstGuessController,
    ) -> None:
        self._first_guess = first_guess
        self._project = project
        self._lock = lock
        self._settings = settings
        self._model: LoadedModel | None = None
        self._control: TrainingControl | None = None
        self._requested = ModelFile(project.model_path)
        #: Where the model came from, or will be saved.
        self.path = project.model_path
        #: The name of a model that was loaded from elsewhere.
        self.imported_name: str | None = None
        #: The settings that the project's own network has been trained with, if it has.
        self.trained: Settings | None = None
        #: The model, or the `ModelWord`, that the user chose for a new network to start from.
        self.start: Path | None = None
        self.load_job: Job[LoadedModel] = Job(jobs, "load-model", self._take_saved, needs_torch=True)
        self.import_job: Job[LoadedModel | InputError] = Job(jobs, "import", self._take_imported, needs_torch=True)
        self.export_job: Job[None] = Job(jobs, "export", needs_torch=True)
        if project.model_path.exists():
            self.load_own()
        # Trust is asked for anew.
        if record := project.manifest.loaded:
            self.load(self._file_of(record))

    @property
    def source(self) -> ModelSource:
        """For the image that the user works on."""
        guess = self._first_guess.guess
        return self._source_with(guess.fitted if guess else None)

    @property
    def source_for_any_image(self) -> ModelSource:
        guess = self._first_guess.guess
        return self._source_with(guess.for_any_image if guess else None)

    @property
    def is_ready(self) -> bool:
        """Whether there is a trained or loaded model. The first guess does not count."""
        return self._source_with(None).settings is not None

    @property
    def is_expected(self) -> bool:
        """Whether such a model is ready, or is being read."""
        return self.is_ready or self.load_job.is_running or self.import_job.is_running

    @property
    def can_segment(self) -> bool:
        return self.source.can_segment

    @property
    def is_foreign(self) -> bool:
        """Whether the loaded model is another program's."""
        return self._model is not None and self._model.own_model is None

    @property
    def starting_point(self) -> StartingPoint | None:
        """What a new network would start from."""
        return starting_point(self._project, self.start)

    def start_from(self, path: Path) -> None:
        self.start = path

    def start_from_scratch(self) -> None:
        """A new network is to start from no model, be it general, chosen, loaded or pretrained."""
        project = self._project
        self.start = Path(ModelWord.NONE)
        if loaded := project.manifest.loaded:
            project.update(loaded=loaded.model_copy(update={"is_start": False}))
        if project.pretrained_model():
            with training_lock(project):
                project.pretraining().archive_training()

    def load_own(self) -> None:
        """Use the model that the project has saved."""
        file = ModelFile(self._project.model_path)
        self.load_job.start(lambda _: _open(file))

    def load(self, file: ModelFile, news: str = "") -> None:
        """Use a model from elsewhere, and record it in the project. If it raises a question, the model in use stays."""
        self._lock.take()
        self._requested = file = replace(file, path=file.path.resolve())
        work = partial(_import_model, self._project, file, self._name_of(file.path), self._settings.choices, news)
        self.import_job.start(work, after=self.load_job)

    def export(self, out: Path) -> None:
        """Write the model in use, with its watershed. The user has agreed to replace what is at `out`."""
        source, origin = self.source, self.path

        def work(monitor: Monitor) -> None:
            from affseg.pipelines.export import export_model, settle_format

            kind = settle_format(out, None, origin, overwrite=True)
            if not (model := source.require().own_model):
                raise InputError("Only a model that was trained with AffSeg can be exported. Train or load one first.")
            monitor.notice("Exporting the model...")
            export_model(model, out, kind, monitor)
            monitor.notice(f"Exported the model to {out}")

        self.export_job.start(work)

    def follow_training(self, control: TrainingControl) -> None:
        """Use the live weights of a training that is starting, once they are of use."""
        self.import_job.discard()
        self._control = control
        self.path = self._project.model_path

    def note_trained(self, settings: Settings) -> None:
        self.trained = settings
        self._settings.set_automatic(settings)

    def end_training(self, model: LoadedModel | None) -> None:
        """Use the `model` that training returned; or, if it failed or was cancelled, the one that it last saved."""
        self._control = None
        if model:
            self._use_own(model)
        elif self._project.model_path.exists():
            self.load_own()
        else:
            self.trained = None
        if self.trained:
            # Resuming must not depend on a file that may since have changed or moved.
            self.start = None

    def forget_own(self) -> None:
        """The project's network has been set aside, so the model that was last loaded is in use again."""
        self.load_job.discard()
        self.trained = None
        if not self.imported_name:
            self._model = None
        restore_loaded_model(self._project)
        record = self._project.manifest.loaded
        # Another program's model that is still in use would only ask its questions again.
        if record and not (record.foreign_path and self.imported_name):
            uses = (
                "Segment uses it, and Train starts from it" if record.is_start and not self.start else "Segment uses it"
            )
            self.load(self._file_of(record), f"Back to {record.name}, as it was loaded. {uses}.")

    def _source_with(self, guess: LoadedModel | None) -> ModelSource:
        settings = self._settings
        return ModelSource(self._model or guess, self._control, watershed_choices(settings.choices), settings.device)

    def _file_of(self, record: LoadedRecord) -> ModelFile:
        return ModelFile(Path(record.foreign_path or self._project.loaded_path))

    def _name_of(self, path: Path) -> str:
        record = self._project.manifest.loaded
        return record.name if record and path == self._project.loaded_path else model_name(path)

    def _use_own(self, model: LoadedModel) -> None:
        self._model = model
        self.path = self._project.model_path
        self.imported_name = None
        self.note_trained(model.settings)

    def _take_saved(self, model: LoadedModel) -> None:
        self._use_own(model)
        self.loaded.emit(model)

    def _take_imported(self, outcome: LoadedModel | InputError) -> None:
        path = self._requested.path
        if isinstance(outcome, InputError):
            self.question_raised.emit(self._requested, outcome)
        elif path == self._project.model_path:
            self.start = None
            self._take_saved(outcome)
        else:
            self._model = outcome
            self.path = path
            self.imported_name = self._name_of(path)
            # Of a model that was chosen to start from and one that is loaded, the later counts.
            if outcome.own_model and path != self._project.loaded_path:
                self.start = None
            self._settings.set_automatic(outcome.settings)
            self.loaded.emit(outcome)


def _open(file: ModelFile) -> LoadedModel:
    model = open_model(file.path, hints=file.hints, trust=file.trust)
    if not isinstance(model, LoadedModel):
        raise InputError(f"{file.path} is not a model. Choose a .safetensors file or a bioimage.io package.")
    return model


def _import_model(
    project: Project, file: ModelFile, name: str, choices: Choices, news: str, monitor: Monitor
) -> LoadedModel | InputError:
    """The model, once the project has a record of it; or the question that the user must answer first."""
    try:
        model = _open(file)
    except (NeedsTrust, NeedsOffsets) as question:
        return question
    monitor.check()
    try:
        _record_loaded(project, file.path, name, model.own_model, choices)
        monitor.notice(news or f"Loaded {name}")
    except OSError as error:
        monitor.notice(f"Loaded {name}, but it cannot be kept with the project. {explain(error)}")
    return model


def _record_loaded(project: Project, path: Path, name: str, own: Model | None, choices: Choices) -> None:
    """Record the model at `path` in the project, with a copy if it is one of our `own`."""
    if path == project.loaded_path:
        return
    project.forget_loaded()
    if path == project.model_path:
        return
    if not project.exists:
        project.update(choices=choices)
    if own:
        own.save(project.loaded_path)
    project.update(loaded=LoadedRecord(name=name, foreign_path=None if own else str(path), is_start=bool(own)))
    recent.remember(project.folder)
    back_up_loaded_model(project)
