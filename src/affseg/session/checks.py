"""What training would make of the data, without training: the label checks, and the augmentation preview."""

from affseg.pipelines.datatypes import AugmentedPatches, LabelCheck, TrainingRequest
from affseg.pipelines.project import GENERAL_START
from affseg.progress import Monitor
from affseg.session.data import DataController
from affseg.session.jobs import Job, JobQueue
from affseg.session.model import ModelController
from affseg.session.settings import UserSettings
from affseg.settings.defaults import default_effort
from affseg.settings.fine_tuning import suits_general


class TrainingChecks:
    def __init__(self, jobs: JobQueue, data: DataController, settings: UserSettings, model: ModelController) -> None:
        self._data = data
        self._settings = settings
        self._model = model
        self._latest: LabelCheck | None = None
        self.labels_job: Job[LabelCheck] = Job(jobs, "check-labels", self._take_check, needs_torch=True)
        self.augment_job: Job[AugmentedPatches] = Job(jobs, "augment", needs_torch=True)

    @property
    def default_effort(self) -> str:
        """The effort that suits the device and the time limit. A GPU counts once the labels have been checked."""
        return default_effort(self._settings.budget.seconds, self._latest.step_times if self._latest else None)

    @property
    def diameter(self) -> float | None:
        """Of the labelled objects, in pixels, when they were last checked."""
        return self._latest.facts.diameter if self._latest else None

    @property
    def start_name(self) -> str | None:
        """The name of the model that a new network would start from, or None for random weights."""
        if point := self._model.starting_point:
            return point.name
        if self._model.start:
            return None
        if self._latest is None:
            return f"{GENERAL_START.name}, if it suits the labels"
        return GENERAL_START.name if suits_general(self._latest.facts, self._settings.choices) else None

    def check_labels(self) -> None:
        request, trained = self._request(), self._model.trained

        def work(monitor: Monitor) -> LabelCheck:
            from affseg.pipelines.training_preview import check_labels

            return check_labels(request, trained, monitor)

        self.labels_job.start(work)

    def preview_augmentation(self, seed: int) -> None:
        request, trained = self._request(), self._model.trained

        def work(monitor: Monitor) -> AugmentedPatches:
            from affseg.pipelines.training_preview import augment_patch

            return augment_patch(request, trained, seed, monitor)

        self.augment_job.start(work)

    def _request(self) -> TrainingRequest:
        settings = self._settings
        return TrainingRequest(
            self._data.pairs, settings.choices, settings.budget, settings.device, start=self._model.start
        )

    def _take_check(self, check: LabelCheck) -> None:
        self._latest = check
        self._settings.set_automatic(check.settings)
