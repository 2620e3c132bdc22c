"""Outlining from clicks and boxes: getting SAM if the user wants it, and embedding the view ahead of their click."""

from collections.abc import Callable
from pathlib import Path

from affseg.annotation.painting import Painting
from affseg.inference.outline import Outline, Outliner, Prompt
from affseg.pipelines import outline
from affseg.pipelines.datatypes import View
from affseg.progress import Monitor
from affseg.session.checks import TrainingChecks
from affseg.session.first_guess import FirstGuessController
from affseg.session.jobs import Job, JobQueue, Policy, load_torch
from affseg.session.model import ModelController
from affseg.session.settings import UserSettings

#: Outlines a prompt in a sample of a painting's image.
OutlineFunction = Callable[[Painting, int, Prompt, Monitor], Outline]


class OutlineController:
    def __init__(
        self,
        jobs: JobQueue,
        settings: UserSettings,
        first_guess: FirstGuessController,
        model: ModelController,
        checks: TrainingChecks,
    ) -> None:
        self._settings = settings
        self._first_guess = first_guess
        self._model = model
        self._checks = checks
        self._prepared: tuple[View, float | None] | None = None
        #: The folder of SAM's weights, if it is used.
        self.sam = outline.find_sam()
        #: Whether the user is still to be asked about SAM.
        self.offers_sam = outline.should_offer_sam()
        self._outliner = Outliner(self.sam, settings.device)
        self.download_job: Job[Path] = Job(jobs, "download-sam", self._use_sam)
        self.prepare_job: Job[None] = Job(jobs, "embed", policy=Policy.COALESCE, needs_torch=True)

    def download_sam(self) -> None:
        self.offers_sam = False
        self.download_job.start(outline.download_sam)

    def use_sam_folder(self, folder: Path) -> None:
        self._use_sam(outline.use_sam_folder(folder))

    def decline_sam(self) -> None:
        self.offers_sam = False
        outline.decline_sam()

    def prepare(self, view: View) -> None:
        """Load the networks and embed the view in the background, since the user is about to click in it."""
        outliner, diameter = self._outliner, self._diameter
        if (view, diameter) != self._prepared:
            self._prepared = view, diameter
            self.prepare_job.cancel()
            self.prepare_job.start(
                lambda monitor: outliner.prepare(view.image, view.sample, view.box, diameter, monitor)
            )

    def function(self) -> OutlineFunction:
        """Outlines with the model and the size of objects as they are now. Call it in a job."""
        outliner, source, diameter = self._outliner, self._model.source, self._diameter

        def outline_prompt(painting: Painting, sample: int, prompt: Prompt, monitor: Monitor) -> Outline:
            load_torch()
            pair = painting.pair
            return outliner.outline(
                pair.raw, sample, prompt, source.get(), diameter, lambda box: pair.labels.read(box, sample), monitor
            )

        return outline_prompt

    @property
    def _diameter(self) -> float | None:
        guess = self._first_guess.guess
        return self._first_guess.diameter or self._checks.diameter or (guess.diameter if guess else None)

    def _use_sam(self, folder: Path) -> None:
        self.sam, self.offers_sam = folder, False
        self._outliner = Outliner(folder, self._settings.device)
        self._prepared = None
