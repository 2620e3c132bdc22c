"""The window's side of training elsewhere: packing the project, and bringing the model back."""

from pathlib import Path

from affseg.errors import InputError
from affseg.progress import Event, Watcher, format_bytes
from affseg.workbench.following import Followed, Follower
from affseg.workbench.jobs import Ended
from affseg.workbench.packing import pack
from affseg.workbench.starting_point import StartingPoint, starting_point
from affseg.workbench.workbench import Workbench

PACK, BRING_BACK = "pack", "bring back"


class Server:
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        bench.listen(self._follow)

    @property
    def blocker(self) -> str | None:
        """Why neither can be done now."""
        bench = self._bench
        if bench.jobs.is_running(PACK) or bench.jobs.is_running(BRING_BACK):
            return "Wait for the copying to end."
        return bench.training_blocker or (None if bench.data.training else "Choose or paint labels first.")

    @property
    def start(self) -> StartingPoint | None:
        """What Train would start from here, while the project has no network of its own."""
        project = self._bench.project
        return None if project.model_path.exists() else starting_point(project, self._bench.start)

    def pack(self, folder: Path, *, network: bool) -> None:
        """With `network`, the copy goes on with the project's, or else starts as the project's would."""
        bench, data, choices = self._bench, self._bench.data, self._bench.choices
        start = self.start if network else None
        self.refuse_if_blocked()
        bench.project.check_copy(folder)

        def work(_: object, watcher: Watcher) -> None:
            bench.flush()
            size = pack(bench.project, data, choices, folder, watcher, network=network, start=start)
            watcher.notice(
                f"Packed into {folder} ({format_bytes(size)}). Copy that folder to the server, and there run: "
                f'affseg train "{folder.name}"'
            )

        bench.start_job(PACK, work)

    def bring_back(self, folder: Path) -> None:
        bench, data, choices = self._bench, self._bench.data, self._bench.choices
        self.refuse_if_blocked()
        bench.claim()
        bench.jobs.cancel("follow")
        # What arrives is shown as any other training that is done elsewhere.
        follower = Follower(bench.project)

        def work(_: object, watcher: Watcher) -> None:
            from affseg.workbench.bringing_back import bring_back

            had_model = bench.project.model_path.exists()
            step = bring_back(bench.project, data, choices, folder, watcher)
            follower.look(Watcher(watcher.report))
            kept = " The model from before is in the project's folder 'earlier'." * had_model
            watcher.notice(f"Now using the model of step {step} from {folder.name}. Your labels are unchanged.{kept}")

        bench.start_job(BRING_BACK, work)

    def refuse_if_blocked(self) -> None:
        if reason := self.blocker:
            raise InputError(reason)

    def _follow(self, kind: str, event: Event) -> None:
        if kind == BRING_BACK and isinstance(event, Followed):
            self._bench.model.path = self._bench.project.model_path
        elif kind == BRING_BACK and isinstance(event, Ended):
            self._bench.follow_others()
