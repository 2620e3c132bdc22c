"""Which weights the preview shows and Segment uses: those being trained, or else the last that were loaded."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from affseg.progress import Event
from affseg.session.events import ModelReady
from affseg.session.following import ModelSaved
from affseg.session.jobs import Ended
from affseg.settings.choices import THRESHOLD, Choices, watershed_choices
from affseg.settings.schema import Settings
from affseg.training.events import Started

if TYPE_CHECKING:
    from affseg.session.events import LoadedModel
    from affseg.session.session import Session
    from affseg.training.control import LiveWeights

#: Until this step the network outlines only noise.
_FIRST_USEFUL_STEP = 15


class ModelInUse:
    def __init__(self, session: Session) -> None:
        self._session = session
        #: Where the model came from, or will be saved.
        self.path = session.project.model_path
        #: Its name, if it was loaded from elsewhere; and whether it then is another program's.
        self.borrowed: str | None = None
        self.is_foreign = False
        #: The settings that the project's own network has been trained with, if it has.
        self.trained: Settings | None = None
        #: Counts the times that the slider went back to the model's own threshold.
        self.threshold_resets = 0
        self._loaded: LoadedModel | None = None
        session.listen(self._follow)

    def current(self, *, threshold: bool = True) -> LoadedModel | None:
        """On the user's device, with their watershed settings or all but their threshold. For a job to ask."""
        from affseg.pipelines.devices import choose_device

        model = trainer.freeze() if (trainer := self._useful_trainer()) else self._loaded
        if model is None:
            return None
        choices, device = self._choices(threshold=threshold), choose_device(self._session.device)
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
        return (
            (weights, self._choices(threshold=False), self.threshold_resets, self._session.device) if weights else None
        )

    def load(self, path: Path) -> None:
        self.path = path
        self._session.start_job("model", lambda tasks, monitor: tasks.load(path, monitor))

    def forget(self) -> None:
        """The project's own network is gone. A model from elsewhere stays in use."""
        self.trained = None
        if not self.borrowed:
            self._loaded = None

    def _choices(self, *, threshold: bool) -> Choices:
        chosen = watershed_choices(self._session.choices)
        return {key: value for key, value in chosen.items() if threshold or key != THRESHOLD}

    def _useful_trainer(self) -> LiveWeights | None:
        trainer = self._session.control.live
        return trainer if trainer and trainer.steps >= _FIRST_USEFUL_STEP else None

    def _follow(self, kind: str, event: Event) -> None:
        own = self._session.project.model_path
        match event:
            case ModelReady(model):
                self._loaded = model
                if self.path == own:
                    self.trained, self.borrowed = model.settings, None
            case Started(settings=settings):
                self.trained = settings
            case ModelSaved() if self.path == own or not self._session.project.manifest.loaded:
                self.load(own)
            case Ended() if kind == "train":
                if not own.exists():
                    self.trained = None
                elif event != Ended():
                    self.load(own)
