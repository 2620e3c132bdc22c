"""Pretraining from the window."""

from collections.abc import Sequence
from dataclasses import dataclass

from affseg.pipelines.project import training_lock
from affseg.progress import Event, Monitor, Notice
from affseg.session.jobs import Ended
from affseg.session.session import Session, Tasks
from affseg.store.image import Image
from affseg.training.control import TrainingControl
from affseg.training.events import Budget

JOB = "pretrain"


@dataclass(frozen=True)
class OfPretraining(Event):
    """Wrapped, so that it is not taken for an event of training."""

    event: Event


class Pretrainer:
    def __init__(self, session: Session) -> None:
        self._session, self.control = session, TrainingControl()
        session.listen(self._follow)

    @property
    def is_running(self) -> bool:
        return self._session.jobs.is_running(JOB)

    def start(self, raws: Sequence[Image], budget: Budget) -> None:
        session, self.control = self._session, TrainingControl()
        arguments = session.project, raws, session.choices, budget, session.device, self.control

        def work(tasks: Tasks, monitor: Monitor) -> None:
            from affseg.pipelines.pretrain import pretrain

            report = monitor.report
            pretrain(
                *arguments, Monitor(lambda e: report(e if isinstance(e, Notice) else OfPretraining(e)), monitor.token)
            )

        session.claim()
        # It would take this job for another process.
        session.jobs.cancel("follow")
        session.forget_start()
        session.start_job(JOB, work)

    def set_aside(self) -> None:
        if self._session.project.pretrained_model():
            with training_lock(self._session.project):
                self._session.project.pretraining().archive_training()

    def _follow(self, kind: str, event: Event) -> None:
        if kind == JOB and isinstance(event, Ended):
            self._session.follow_others()
