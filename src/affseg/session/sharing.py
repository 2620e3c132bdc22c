"""The window's exchange with other people and programs: exporting, loading packages, and their affinities."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from affseg.errors import InputError, explain
from affseg.inference.affinity_format import NO_HINTS, AffinityHints, NeedsOffsets
from affseg.inference.precomputed import PrecomputedAffinities
from affseg.network.exchange.package import NeedsTrust
from affseg.pipelines.inputs import RunOptions
from affseg.pipelines.models import open_model
from affseg.pipelines.project import back_up_loaded_model, model_name, restore_loaded_model
from affseg.progress import Event, Monitor
from affseg.session.events import ModelReady
from affseg.session.jobs import Ended
from affseg.session.session import Session, Tasks
from affseg.settings.choices import THRESHOLD, Choices, watershed_choices
from affseg.store import recent
from affseg.store.image import Image
from affseg.store.project import LoadedRecord

if TYPE_CHECKING:
    from affseg.network.model import Model


@dataclass(frozen=True)
class Loading:
    """A model to load, with all that the user has said about it so far."""

    path: Path
    trust: bool = False
    layout: AffinityHints = NO_HINTS


@dataclass(frozen=True)
class Loaded(Event):
    """Comes just before its `ModelReady`."""

    path: Path
    name: str
    is_foreign: bool


@dataclass(frozen=True)
class TrustWanted(Event):
    loading: Loading


@dataclass(frozen=True)
class OffsetsWanted(Event):
    loading: Loading
    reason: str


class Sharing:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._is_reload_due = False
        session.listen(self._follow)

    def reload(self) -> None:
        """Load what was in use when the project was left, after its own network. Trust is asked for anew."""
        session = self._session
        self._is_reload_due = session.jobs.is_running("model")
        if (record := session.project.manifest.loaded) and not (self._is_reload_due or session.training_blocker):
            self.load(Loading(Path(record.foreign_path or session.project.loaded_path)))

    def return_to_loaded(self) -> None:
        """Once the project's own network is set aside, the model that was last loaded is in use again."""
        project = self._session.project
        restore_loaded_model(project)
        # Another program's model that is still in use would only ask its questions again.
        if (record := project.manifest.loaded) and not (record.foreign_path and self._session.model.borrowed):
            start = ", and Train starts from it" * (record.is_start and not self._session.start)
            news = f"Back to {record.name}, as it was loaded. Segment uses it{start}."
            self.load(Loading(Path(record.foreign_path or project.loaded_path)), news)

    def export(self, out: Path) -> None:
        """The weights that Segment uses, with its watershed. The user has agreed to replace what is at `out`."""
        origin = self._session.model.path

        def work(tasks: Tasks, monitor: Monitor) -> None:
            from affseg.network.model import Model
            from affseg.pipelines.export import export_model, settle_format

            kind = settle_format(out, None, origin, overwrite=True)
            if not isinstance(model := self._session.current_model(), Model):
                raise InputError("Only a model that was trained with AffSeg can be exported. Train or load one first.")
            monitor.notice("Exporting the model...")
            export_model(model, out, kind, monitor)
            monitor.notice(f"Exported the model to {out}")

        self._session.start_job("export", work)

    def load(self, loading: Loading, news: str = "") -> None:
        """Ends in `ModelReady`; or in a question, and then the model in use stays."""
        project, path = self._session.project, loading.path.resolve()
        record = project.manifest.loaded if path == project.loaded_path else None
        name = record.name if record else model_name(path)
        self._is_reload_due = False
        self._session.claim()

        def work(tasks: Tasks, monitor: Monitor) -> None:
            from affseg.inference.packaged import PackagedModel
            from affseg.network.model import Model

            try:
                model = open_model(path, hints=loading.layout, trust=loading.trust)
            except NeedsTrust:
                monitor.report(TrustWanted(loading))
            except NeedsOffsets as error:
                monitor.report(OffsetsWanted(loading, error.reason))
            else:
                own = model.own_model
                monitor.check()
                try:
                    self._keep(path, name, own)
                    monitor.notice(news or f"Loaded {name}")
                except OSError as error:
                    monitor.notice(f"Loaded {name}, but it cannot be kept with the project. {explain(error)}")
                monitor.report(Loaded(path, name, is_foreign=own is None))
                if isinstance(loaded := own or model, Model | PackagedModel):
                    monitor.report(ModelReady(loaded))

        self._session.start_job("model", work)

    def segment(
        self, image: Image, apart: Image | None, layout: AffinityHints, choices: Choices, options: RunOptions
    ) -> None:
        """Segment `image` by the affinities that it holds, or by those `apart` from it."""
        # The slider is left out of the run, so that moving it does not make this another one.
        usual = {key: value for key, value in watershed_choices(self._session.choices).items() if key != THRESHOLD}
        self._session.results.segment(image, PrecomputedAffinities(layout, usual | choices, apart), options)

    def _keep(self, path: Path, name: str, own: Model | None) -> None:
        """Record the model at `path` in the project, with a copy if it is one of our `own`."""
        project = self._session.project
        if path == project.loaded_path:
            return
        project.forget_loaded()
        if path == project.model_path:
            return
        if not project.exists:
            project.update(choices=self._session.choices)
        if own:
            own.save(project.loaded_path)
        project.update(loaded=LoadedRecord(name=name, foreign_path=None if own else str(path), is_start=bool(own)))
        recent.remember(project.folder)
        back_up_loaded_model(project)

    def _follow(self, kind: str, event: Event) -> None:
        session, model = self._session, self._session.model
        if isinstance(event, Loaded):
            model.path, model.borrowed, model.is_foreign = event.path, event.name, event.is_foreign
            # Of a model that was chosen to start from and one that is loaded, the later counts.
            if not event.is_foreign and event.path != session.project.loaded_path:
                session.start = None
        elif kind == "model" and isinstance(event, Ended) and self._is_reload_due:
            self.reload()
