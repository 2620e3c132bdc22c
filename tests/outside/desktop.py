"""A program in a process and on a screen of its own, which gets real mouse events from xdotool."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import ImageGrab

#: How long to wait for anything, in seconds.
PATIENCE = 120


class Desktop:
    def __init__(self, process: subprocess.Popen, environment: dict[str, str], folder: Path) -> None:
        self._process, self._environment, self._folder = process, environment, folder

    @property
    def output(self) -> str:
        return (self._folder / "output.txt").read_text(errors="replace")

    def find(self, kind: str, pattern: str) -> dict[str, Any]:
        """Wait for a `menu` entry, `button` or `label` whose text matches, and which is enabled and at rest."""

        def matches() -> list[dict[str, Any]]:
            items = (item for item in self._look() if item["kind"] == kind and item["reachable"])
            return [item for item in items if re.fullmatch(pattern, item["text"], re.DOTALL)]

        def at_rest() -> dict[str, Any] | None:
            places = [(item["x"], item["y"]) for item in matches()]
            return next((item for item in matches() if (item["x"], item["y"]) in places), None)

        return self._wait_for(at_rest, f"the {kind} {pattern!r}")

    def click(self, kind: str, pattern: str) -> None:
        # Opening a submenu or a step may move things while the mouse is on its way.
        item, pointed = self.find(kind, pattern), None
        while item != pointed:
            self.xdotool("mousemove", item["x"], item["y"])
            item, pointed = self.find(kind, pattern), item
        self.xdotool("click", 1)

    def choose(self, *entries: str) -> None:
        for entry in entries:
            self.click("menu", entry)

    def fill_screen(self) -> None:
        """There is no window manager to do that."""
        self.find("menu", "File")
        size = self.xdotool("getdisplaygeometry").split()
        window = self.xdotool("search", "--onlyvisible", "--name", "^napari").split()[0]
        self.xdotool("windowmove", window, 0, 0, "windowsize", window, *size, "windowfocus", window)

    def exit_status(self) -> int:
        return self._process.wait(PATIENCE)

    def screenshot(self, path: Path) -> None:
        ImageGrab.grab(xdisplay=self._environment["DISPLAY"]).save(path)

    def xdotool(self, *arguments: object) -> str:
        command = ["xdotool", *map(str, arguments)]
        return subprocess.run(command, env=self._environment, check=True, capture_output=True, text=True).stdout

    def _look(self) -> list[dict[str, Any]]:
        """What is on screen, by a report that was made after this call."""
        path, asked = self._folder / "screen.json", time.time()

        def fresh_report() -> dict[str, Any] | None:
            report = json.loads(path.read_text()) if path.exists() else None
            return report if report and report["time"] > asked else None

        return self._wait_for(fresh_report, "the window to answer")["items"]

    def _wait_for(self, condition: Callable[[], Any], what: str) -> Any:
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            if (status := self._process.poll()) is not None:
                raise ChildProcessError(f"The program ended with status {status}:\n{self.output}")
            if time.monotonic() > deadline:
                self.screenshot(picture := self._folder / "timeout.png")
                raise TimeoutError(f"Waited in vain for {what}. See {picture}. The program wrote:\n{self.output}")
            time.sleep(0.05)
        return result


@contextlib.contextmanager
def running(command: Sequence[str | Path], binding: str, folder: Path) -> Iterator[Desktop]:
    """Run `command` as a new user would, whose settings and projects are kept in `folder`."""
    from pyvirtualdisplay import Display

    paths = filter(None, [str(Path(__file__).parent / "observer"), os.environ.get("PYTHONPATH")])
    with Display(size=(1400, 900), color_depth=24, manage_global_env=False) as display:
        environment = display.env() | {
            "QT_API": binding,
            "QT_QPA_PLATFORM": "xcb",
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONFAULTHANDLER": "1",
            "AFFSEG_SCREEN": str(folder / "screen.json"),
            **{f"XDG_{kind}_HOME": str(folder / kind.lower()) for kind in ("CONFIG", "DATA", "CACHE", "STATE")},
        }
        with (folder / "output.txt").open("w") as output:
            process = subprocess.Popen(
                command, cwd=folder, env=environment, stdout=output, stderr=output, start_new_session=True
            )
        try:
            yield Desktop(process, environment, folder)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
