"""The window's exchange with other people and programs: exporting, loading packages, and their affinities."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from affseg.errors import InputError, explain
from affseg.inference.conventions import UNSAID, Layout, NeedsOffsets
from affseg.inference.given import GivenAffinities
from affseg.network.exchange.package import NeedsTrust
from affseg.progress import Event, Watcher
from affseg.settings.choices import Choices, watershed_choices
from affseg.store import recent
from affseg.store.image import Image
from affseg.store.project import LoadedRecord
from affseg.workbench.events import ModelReady
from affseg.workbench.importing import open_foreign
from affseg.workbench.jobs import Ended
from affseg.workbench.model_in_use import keep_spare_of_loaded, restore_loaded
from affseg.workbench.results import THRESHOLD
from affseg.workbench.run_options import RunOptions
from affseg.workbench.starting_point import model_name
from affseg.workbench.workbench import Tasks, Workbench

if TYPE_CHECKING:
    from affseg.network.model import Model


@dataclass(frozen=True)
class Loading:
    """A model to load, with all that the user has said about it so far."""

    path: Path
    trust: bool = False
    layout: Layout = UNSAID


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
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._is_reload_due = False
        bench.listen(self._follow)

    def reload(self) -> None:
        """Load what was in use when the project was left, after its own network. Trust is asked for anew."""
        bench = self._bench
        self._is_reload_due = bench.jobs.is_running("model")
        if (record := bench.project.manifest.loaded) and not (self._is_reload_due or bench.training_blocker):
            self.load(Loading(Path(record.foreign_path or bench.project.loaded_path)))

    def return_to_loaded(self) -> None:
        """Once the project's own network is set aside, the model that was last loaded is in use again."""
        project = self._bench.project
        restore_loaded(project)
        # Another program's model that is still in use would only ask its questions again.
        if (record := project.manifest.loaded) and not (record.foreign_path and self._bench.model.borrowed):
            start = ", and Train starts from it" * (record.is_start and not self._bench.start)
            news = f"Back to {record.name}, as it was loaded. Segment uses it{start}."
            self.load(Loading(Path(record.foreign_path or project.loaded_path)), news)

    def export(self, out: Path) -> None:
        """The weights that Segment uses, with its watershed. The user has agreed to replace what is at `out`."""
        origin = self._bench.model.path

        def work(tasks: Tasks, watcher: Watcher) -> None:
            from affseg.network.model import Model
            from affseg.workbench.exporting import export_model, settle_format

            kind = settle_format(out, None, origin, overwrite=True)
            if not isinstance(model := self._bench.current_model(), Model):
                raise InputError("Only a model that was trained with AffSeg can be exported. Train or load one first.")
            watcher.notice("Exporting the model...")
            export_model(model, out, kind, watcher)
            watcher.notice(f"Exported the model to {out}")

        self._bench.start_job("export", work)

    def load(self, loading: Loading, news: str = "") -> None:
        """Ends in `ModelReady`; or in a question, and then the model in use stays."""
        project, path = self._bench.project, loading.path.resolve()
        record = project.manifest.loaded if path == project.loaded_path else None
        name = record.name if record else model_name(path)
        self._is_reload_due = False
        self._bench.claim()

        def work(tasks: Tasks, watcher: Watcher) -> None:
            from affseg.network.devices import CPU
            from affseg.network.model import load_model

            try:
                foreign = open_foreign(path, loading.layout, {}, CPU, trust=loading.trust)
            except NeedsTrust:
                watcher.report(TrustWanted(loading))
            except NeedsOffsets as error:
                watcher.report(OffsetsWanted(loading, str(error)))
            else:
                own = None if foreign else load_model(path, CPU)
                watcher.check()
                try:
                    self._keep(path, name, own)
                    watcher.notice(news or f"Loaded {name}")
                except OSError as error:
                    watcher.notice(f"Loaded {name}, but it cannot be kept with the project. {explain(error)}")
                watcher.report(Loaded(path, name, is_foreign=own is None))
                if model := foreign or own:
                    watcher.report(ModelReady(model))

        self._bench.start_job("model", work)

    def segment(self, image: Image, apart: Image | None, layout: Layout, choices: Choices, options: RunOptions) -> None:
        """Segment `image` by the affinities that it holds, or by those `apart` from it."""
        # The slider is left out of the run, so that moving it does not make this another one.
        usual = {key: value for key, value in watershed_choices(self._bench.choices).items() if key != THRESHOLD}
        self._bench.results.segment(image, GivenAffinities(layout, usual | choices, apart), options)

    def _keep(self, path: Path, name: str, own: Model | None) -> None:
        """Record the model at `path` in the project, with a copy if it is one of our `own`."""
        project = self._bench.project
        if path == project.loaded_path:
            return
        project.forget_loaded()
        if path == project.model_path:
            return
        if not project.exists:
            project.update(choices=self._bench.choices)
        if own:
            own.save(project.loaded_path)
        project.update(loaded=LoadedRecord(name=name, foreign_path=None if own else str(path), is_start=bool(own)))
        recent.remember(project.folder)
        keep_spare_of_loaded(project)

    def _follow(self, kind: str, event: Event) -> None:
        bench, model = self._bench, self._bench.model
        if isinstance(event, Loaded):
            model.path, model.borrowed, model.is_foreign = event.path, event.name, event.is_foreign
            # Of a model that was chosen to start from and one that is loaded, the later counts.
            if not event.is_foreign and event.path != bench.project.loaded_path:
                bench.start = None
        elif kind == "model" and isinstance(event, Ended) and self._is_reload_due:
            self.reload()
