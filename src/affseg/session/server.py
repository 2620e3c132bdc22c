"""The window's side of training elsewhere: packing the project, and bringing the model back."""

from pathlib import Path

from affseg.errors import InputError
from affseg.pipelines.pack import pack
from affseg.pipelines.project import StartingPoint, starting_point
from affseg.progress import Event, Monitor
from affseg.session.following import Followed, Follower
from affseg.session.jobs import Ended
from affseg.session.session import Session
from affseg.text import format_bytes

PACK, BRING_BACK = "pack", "bring back"


class Server:
    def __init__(self, session: Session) -> None:
        self._session = session
        session.listen(self._follow)

    @property
    def blocker(self) -> str | None:
        """Why neither can be done now."""
        session = self._session
        if session.jobs.is_running(PACK) or session.jobs.is_running(BRING_BACK):
            return "Wait for the copying to end."
        return session.training_blocker or (None if session.data.training else "Choose or paint labels first.")

    @property
    def start(self) -> StartingPoint | None:
        """What Train would start from here, while the project has no network of its own."""
        project = self._session.project
        return None if project.model_path.exists() else starting_point(project, self._session.start)

    def pack(self, folder: Path, *, network: bool) -> None:
        """With `network`, the copy goes on with the project's, or else starts as the project's would."""
        session, data, choices = self._session, self._session.data, self._session.choices
        start = self.start if network else None
        self.refuse_if_blocked()
        session.project.check_copy(folder)

        def work(_: object, monitor: Monitor) -> None:
            session.flush()
            size = pack(session.project, data, choices, folder, monitor, network=network, start=start)
            monitor.notice(
                f"Packed into {folder} ({format_bytes(size)}). Copy that folder to the server, and there run: "
                f'affseg train "{folder.name}"'
            )

        session.start_job(PACK, work)

    def bring_back(self, folder: Path) -> None:
        session, data, choices = self._session, self._session.data, self._session.choices
        self.refuse_if_blocked()
        session.claim()
        session.jobs.cancel("follow")
        # What arrives is shown as any other training that is done elsewhere.
        follower = Follower(session.project)

        def work(_: object, monitor: Monitor) -> None:
            from affseg.pipelines.bring_back import bring_back

            had_model = session.project.model_path.exists()
            step = bring_back(session.project, data, choices, folder, monitor)
            follower.look(Monitor(monitor.report))
            kept = " The model from before is in the project's folder 'earlier'." * had_model
            monitor.notice(f"Now using the model of step {step} from {folder.name}. Your labels are unchanged.{kept}")

        session.start_job(BRING_BACK, work)

    def refuse_if_blocked(self) -> None:
        if reason := self.blocker:
            raise InputError(reason)

    def _follow(self, kind: str, event: Event) -> None:
        if kind == BRING_BACK and isinstance(event, Followed):
            self._session.model.path = self._session.project.model_path
        elif kind == BRING_BACK and isinstance(event, Ended):
            self._session.follow_others()
