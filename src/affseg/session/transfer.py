"""Training on a server: packing a copy of the project, and bringing its model back."""

from pathlib import Path

from affseg.errors import InputError
from affseg.pipelines.pack import pack
from affseg.pipelines.project import ProjectLock, StartingPoint
from affseg.progress import Monitor
from affseg.session.data import DataController
from affseg.session.following import Follower
from affseg.session.jobs import Job, JobQueue
from affseg.session.model import ModelController
from affseg.session.settings import UserSettings
from affseg.session.training import TrainingController
from affseg.store.project import Project
from affseg.text import format_bytes


class ProjectTransfer:
    def __init__(
        self,
        project: Project,
        lock: ProjectLock,
        jobs: JobQueue,
        data: DataController,
        settings: UserSettings,
        model: ModelController,
        training: TrainingController,
    ) -> None:
        self._project = project
        self._lock = lock
        self._data = data
        self._settings = settings
        self._model = model
        self._training = training
        self.pack_job: Job[None] = Job(jobs, "pack", needs_torch=True)
        self.bring_back_job: Job[None] = Job(jobs, "bring-back", lambda _: model.load_own(), needs_torch=True)
        self.bring_back_job.ended.connect(training.start_following)
        training.follow_events_of(self.bring_back_job)

    @property
    def is_running(self) -> bool:
        return self.pack_job.is_running or self.bring_back_job.is_running

    @property
    def blocker(self) -> str | None:
        """Why neither can be done now."""
        if self.is_running:
            return "Wait for the copying to end."
        return self._training.blocker or (None if self._data.training else "Choose or paint labels first.")

    @property
    def starting_point(self) -> StartingPoint | None:
        """What Train would start from here, while the project has no network of its own."""
        return None if self._project.model_path.exists() else self._model.starting_point

    def refuse_if_blocked(self) -> None:
        if reason := self.blocker:
            raise InputError(reason)

    def pack(self, folder: Path, *, network: bool) -> None:
        """With `network`, the copy resumes the project's training, or else starts as that would."""
        self.refuse_if_blocked()
        self._project.check_copy(folder)
        project, autosave, data, choices = self._project, self._data.autosave, self._data.pairs, self._settings.choices
        start = self.starting_point if network else None

        def work(monitor: Monitor) -> None:
            autosave.flush()
            size = pack(project, data, choices, folder, monitor, network=network, start=start)
            monitor.notice(
                f"Packed into {folder} ({format_bytes(size)}). Copy that folder to the server, and there run: "
                f'affseg train "{folder.name}"'
            )

        self.pack_job.start(work)

    def bring_back(self, folder: Path) -> None:
        self.refuse_if_blocked()
        self._lock.take()
        self._training.stop_following()
        project, data, choices = self._project, self._data.pairs, self._settings.choices
        # What arrives is shown as any other training that is done elsewhere.
        follower = Follower(project)

        def work(monitor: Monitor) -> None:
            from affseg.pipelines.bring_back import bring_back

            earlier = (
                " The model from before is in the project's folder 'earlier'." if project.model_path.exists() else ""
            )
            step = bring_back(project, data, choices, folder, monitor)
            follower.look(Monitor(monitor.report))
            monitor.notice(
                f"Now using the model of step {step} from {folder.name}. Your labels are unchanged.{earlier}"
            )

        self.bring_back_job.start(work)

    def cancel(self) -> None:
        self.pack_job.cancel()
        self.bring_back_job.cancel()
