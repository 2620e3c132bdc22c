"""Who may write to a project: one window for its annotation and results, and one trainer for its network."""

import threading
from contextlib import AbstractContextManager, ExitStack

from affseg.errors import explain
from affseg.store.locking import locked
from affseg.store.project import Project


def training_lock(project: Project) -> AbstractContextManager[None]:
    """To hold around whatever writes the project's `training_parts`."""
    project.check_parts()
    return locked(
        project.training_lock,
        lambda holder: (
            f"{project.folder} is being trained already, by {holder}. Wait for that to end, or stop it. "
            "To follow it meanwhile, open the project in napari."
        ),
    )


class ProjectLock:
    """Keeps other windows out of a project. Any thread may take it."""

    def __init__(self, project: Project) -> None:
        self._project, self._held, self._changing = project, ExitStack(), threading.Lock()
        #: Why the folder could not be written to when that was last tried. Such a project can still be looked at.
        self.fault: str | None = None

    def take(self) -> None:
        """Before each write. An InputError says which other window has the project."""
        with self._changing:
            if self._project.holds_window_lock:
                return
            try:
                self._held.enter_context(locked(self._project.window_lock, self._refusal))
            except OSError as error:
                self.fault = explain(error)
            else:
                self._project.holds_window_lock, self.fault = True, None

    def release(self) -> None:
        with self._changing:
            self._project.holds_window_lock = False
            self._held.close()

    def _refusal(self, holder: str) -> str:
        return (
            f"{self._project.folder} is open in another window ({holder}), and two would overwrite each other's "
            "painting. Close that one first, or use its 'Save as...' to make a copy."
        )
