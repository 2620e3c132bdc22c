"""What training would make of the data, without training: the label checks, its plan, and the time of a step."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from affseg.pipelines.datatypes import LabelCheck, StepTime, TrainingPlan, TrainingRequest
from affseg.pipelines.project import GENERAL_START
from affseg.progress import Event, Monitor
from affseg.session.data import DataController
from affseg.session.jobs import Job, JobQueue, Policy, Work
from affseg.session.model import ModelController
from affseg.session.settings import UserSettings
from affseg.settings.choices import fixed_changes
from affseg.settings.defaults import default_effort
from affseg.settings.fine_tuning import suits_general
from affseg.settings.schema import Settings
from affseg.store.image import Image
from affseg.store.project import Project

if TYPE_CHECKING:
    from affseg.pipelines.training_preview import Planner


@dataclass(frozen=True)
class _DataRead(Event):
    """The `planner` has read the training pairs and the image that `data` stands for."""

    data: object
    planner: Planner


class TrainingChecks:
    def __init__(
        self, project: Project, jobs: JobQueue, data: DataController, settings: UserSettings, model: ModelController
    ) -> None:
        self._project = project
        self._data = data
        self._settings = settings
        self._model = model
        self._latest: LabelCheck | None = None
        self._planner: Planner | None = None
        self._planned_data: object = None
        self.labels_job: Job[LabelCheck] = Job(jobs, "check-labels", self._take_check, needs_torch=True)
        self.plan_job: Job[TrainingPlan] = Job(jobs, "plan", self._take_plan, policy=Policy.COALESCE, needs_torch=True)
        self.timing_job: Job[StepTime] = Job(jobs, "time-step", needs_torch=True)
        self.plan_job.on(_DataRead, self._take_planner)

    @property
    def default_effort(self) -> str:
        """The effort that suits the device and the time limit. A GPU counts once the labels have been checked."""
        return default_effort(self._settings.budget.seconds, self._latest.step_times if self._latest else None)

    @property
    def resumed(self) -> Settings | None:
        """The settings of the network that training would go on with. None if it would begin a new one."""
        trained = self._model.trained
        return trained if trained and not fixed_changes(trained, self._settings.choices) else None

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
        request, trained = self._request(), self.resumed

        def work(monitor: Monitor) -> LabelCheck:
            from affseg.pipelines.training_preview import check_labels

            return check_labels(self._project, request, trained, monitor)

        self.labels_job.start(work)

    def plan(self, image: Image, seed: int) -> None:
        """`plan_job` gives the plan with the patch that `seed` draws: from the labels, or without any from `image`."""

        def prepare() -> Work[TrainingPlan]:
            request, trained = self._request(), self.resumed
            data = tuple(request.data.training), image
            known = self._planner if data == self._planned_data else None

            def work(monitor: Monitor) -> TrainingPlan:
                from affseg.pipelines.training_preview import Planner

                planner = known or Planner(self._project, request.data, image, monitor)
                monitor.report(_DataRead(data, planner))
                return planner.plan(request, trained, seed)

            return work

        self.plan_job.schedule(prepare)

    def time_step(self, plan: TrainingPlan) -> None:
        """`timing_job` gives the time of a training step with the latest `plan`."""
        if planner := self._planner:
            self.timing_job.start(
                partial(planner.time_step, plan.settings, self._settings.device), after=self.timing_job
            )

    def stop_planning(self) -> None:
        """Free the data that plans were made from. The next one reads the labels anew."""
        self.plan_job.discard()
        self.timing_job.discard()
        self._planner = self._planned_data = None

    def _request(self) -> TrainingRequest:
        settings = self._settings
        return TrainingRequest(
            self._data.pairs, settings.choices, settings.budget, settings.device, start=self._model.start
        )

    def _take_check(self, check: LabelCheck) -> None:
        self._latest = check
        self._settings.set_automatic(check.settings)

    def _take_planner(self, event: _DataRead) -> None:
        self._planned_data, self._planner = event.data, event.planner

    def _take_plan(self, plan: TrainingPlan) -> None:
        self._settings.set_automatic(plan.settings)
