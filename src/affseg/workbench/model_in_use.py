"""Which weights the preview shows and Segment uses: those being trained, or else the last that were loaded."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

from affseg.progress import Event
from affseg.settings.choices import Choices, watershed_choices
from affseg.settings.schema import Settings
from affseg.store.atomic import copy_finished, replacing
from affseg.store.project import Project, is_project
from affseg.training.events import Started
from affseg.workbench.events import ModelReady
from affseg.workbench.following import ModelSaved
from affseg.workbench.jobs import Ended
from affseg.workbench.results import THRESHOLD

if TYPE_CHECKING:
    from affseg.training.trainer import Trainer
    from affseg.workbench.events import LoadedModel
    from affseg.workbench.training_job import TrainingJob
    from affseg.workbench.workbench import Workbench

#: Until this step the network outlines only noise.
_FIRST_USEFUL_STEP = 15
_SPARE = "earlier/loaded-{}"


class ModelInUse:
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        #: Where the model came from, or will be saved.
        self.path = bench.project.model_path
        #: Its name, if it was loaded from elsewhere; and whether it then is another program's.
        self.borrowed: str | None = None
        self.is_foreign = False
        #: The settings that the project's own network has been trained with, if it has.
        self.trained: Settings | None = None
        self.training: TrainingJob | None = None
        #: Counts the times that the slider went back to the model's own threshold.
        self.threshold_resets = 0
        self._loaded: LoadedModel | None = None
        bench.listen(self._follow)

    def current(self, *, threshold: bool = True) -> LoadedModel | None:
        """On the user's device, with their watershed settings or all but their threshold. For a job to ask."""
        from affseg.training.device_choice import choose_device

        model = trainer.freeze() if (trainer := self._useful_trainer()) else self._loaded
        if model is None:
            return None
        choices, device = self._choices(threshold=threshold), choose_device(self._bench.device)
        return model.adjusted(choices, device) if choices or device != model.device else model

    @property
    def own_settings(self) -> Settings | None:
        """The model's, without the user's choices. Asking touches no device, so the window's thread may."""
        model = self._useful_trainer() or self._loaded
        return model.settings if model else None

    def version(self) -> object:
        """Cheap to ask, and changes whenever `current` does. None while there is no model."""
        weights = trainer.steps if (trainer := self._useful_trainer()) else self._loaded
        # The preview follows a chosen threshold by itself, without the network.
        return (weights, self._choices(threshold=False), self.threshold_resets, self._bench.device) if weights else None

    def load(self, path: Path) -> None:
        self.path = path
        self._bench.start_job("model", lambda tasks, watcher: tasks.load(path, watcher))

    def forget(self) -> None:
        """The project's own network is gone. A model from elsewhere stays in use."""
        self.trained = None
        if not self.borrowed:
            self._loaded = None

    def _choices(self, *, threshold: bool) -> Choices:
        chosen = watershed_choices(self._bench.choices)
        return {key: value for key, value in chosen.items() if threshold or key != THRESHOLD}

    def _useful_trainer(self) -> Trainer | None:
        trainer = self.training and self.training.trainer
        return trainer if trainer and trainer.steps >= _FIRST_USEFUL_STEP else None

    def _follow(self, kind: str, event: Event) -> None:
        own = self._bench.project.model_path
        match event:
            case ModelReady(model):
                self._loaded = model
                if self.path == own:
                    self.trained, self.borrowed = model.settings, None
            case Started(settings=settings):
                self.trained = settings
            case ModelSaved() if self.path == own or not self._bench.project.manifest.loaded:
                self.load(own)
            case Ended() if kind == "train":
                self.training = None
                if not own.exists():
                    self.trained = None
                elif event != Ended():
                    self.load(own)


def keep_spare_of_loaded(project: Project) -> None:
    """Training deletes the loaded model, so it is also kept in `earlier/`, as a project that holds nothing else."""
    record = project.manifest.loaded
    if not (record and (record.foreign_path or project.loaded_path.is_file())):
        return
    content = record.foreign_path.encode(errors="replace") if record.foreign_path else project.loaded_path.read_bytes()
    with replacing(project.folder / _SPARE.format(hashlib.sha256(content).hexdigest()[:12])) as scratch:
        _copy_loaded(project, Project(scratch))


def spares_of_loaded(project: Project) -> list[Path]:
    """The folder of each model that has been loaded into the project, the latest first."""
    folders = filter(is_project, project.folder.glob(_SPARE.format("?" * 12)))
    return sorted(folders, key=lambda folder: folder.stat().st_mtime_ns, reverse=True)


def restore_loaded(project: Project) -> None:
    """Make the model that was last loaded the project's loaded one again, if training has taken its place."""
    if not project.manifest.loaded and (spares := spares_of_loaded(project)):
        _copy_loaded(Project(spares[0]), project)


def _copy_loaded(source: Project, target: Project) -> None:
    if (record := source.manifest.loaded) and not record.foreign_path:
        # First, so that no record is ever without its model.
        with replacing(target.loaded_path) as scratch:
            copy_finished(source.loaded_path, scratch)
    target.update(loaded=record)
