"""Whether memory and the project's size stay flat while the real window trains for a long time.

    python benchmarks/soak.py [MINUTES]

A scripted user trains with default settings on the simulated 2D sample, with the live outlines on. Every few seconds
the user moves and zooms the view, and now and then outlines another cell. The first fifth of the time is warm-up.
Without a screen, start it through `xvfb-run -a -s "-screen 0 1400x900x24"`.
"""

import argparse
import contextlib
import itertools
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from skimage.measure import regionprops

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from robot import Robot, scratch_user

from affseg import simulation
from affseg.gui.launch import open_window
from affseg.session.preview import Previewed
from affseg.training.events import LabelsRead, SnapshotTaken, Stepped, Validated

MOVE_SECONDS = 5
MOVES_PER_EDIT = 4
WARM_UP_SHARE = 0.2
MAX_GROWTH = 0.1
COUNTED = {Previewed: "previews", SnapshotTaken: "snapshots", Validated: "scores", LabelsRead: "readings of labels"}


@dataclass(frozen=True)
class Reading:
    minutes: float
    step: int
    memory: int  #: resident, in bytes
    threads: int
    parts: Counter[str]  #: the bytes of each file and folder in the project

    def row(self) -> str:
        megabytes = f"{self.memory / 1e6:.0f} | {self.parts.total() / 1e6:.1f}"
        return f"| {self.minutes:.1f} | {self.step} | {self.threads} | {megabytes} |"


def sizes_of_parts(project: Path) -> Counter[str]:
    sizes: Counter[str] = Counter()
    # Training replaces files and folders meanwhile. os.walk goes on past a folder that has vanished.
    for folder, _, names in os.walk(project):
        for file in (Path(folder, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                sizes[file.relative_to(project).parts[0]] += file.stat().st_size
    return sizes


def moves(robot: Robot) -> Iterator[None]:
    """Each moves the view. Some first outline a cell in the sample's unlabelled half."""
    truth, rng = simulation.epithelium().labels, np.random.default_rng(0)
    unlabelled = [cell for cell in regionprops(truth) if cell.bbox[3] < truth.shape[1] // 2 and cell.area > 300]
    for number in itertools.count():
        if number % MOVES_PER_EDIT == 0:
            cell = unlabelled[rng.integers(len(unlabelled))]
            robot.look_at(cell.centroid, 200)
            robot.draw_around(truth == cell.label)
        robot.look_at(rng.uniform(0, truth.shape), rng.uniform(100, 700))
        yield


def soak(robot: Robot, minutes: float, counts: Counter[str]) -> Iterator[Reading]:
    """One reading after each move. `counts` gains what the panel hears of."""
    robot.train_until(lambda: robot.heard(Stepped))
    session, start, step = robot.ui.session, time.monotonic(), 0
    for _ in moves(robot):
        robot.wait(MOVE_SECONDS)
        if not session.training.is_running:
            raise RuntimeError(f"Training has ended. The panel says: {robot.panel.message.text()!r}")
        step = max([step, *(event.point.step for event in robot.heard(Stepped))])
        counts.update({name: len(robot.heard(kind)) for kind, name in COUNTED.items()})
        robot.forget_heard()
        passed, memory = (time.monotonic() - start) / 60, psutil.Process().memory_info().rss
        yield Reading(passed, step, memory, threading.active_count(), sizes_of_parts(session.project.folder))
        if passed >= minutes:
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("minutes", type=float, nargs="?", default=30)
    minutes, readings, counts = parser.parse_args().minutes, [], Counter()
    print("| Minutes | Step | Threads | Memory, MB | Project, MB |\n|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as name,
        scratch_user(Path(name)),
        Robot(*open_window(sample="epithelium", device="cpu")) as robot,
    ):
        for reading in soak(robot, minutes, counts):
            if not readings or int(reading.minutes) > int(readings[-1].minutes):
                print(reading.row(), flush=True)
            readings.append(reading)
    warm = [reading for reading in readings if reading.minutes >= WARM_UP_SHARE * minutes]
    first, last = warm[0], warm[-1]
    print(f"\n| Part | kB at {first.minutes:.0f} min | kB at {last.minutes:.0f} min |\n|---|---|---|")
    for part, size in last.parts.most_common():
        print(f"| {part} | {first.parts[part] / 1e3:,.0f} | {size / 1e3:,.0f} |")
    low, high = (extreme(reading.memory for reading in warm) for extreme in (min, max))
    print(f"\n{last.step} steps, with {', '.join(f'{count} {name}' for name, count in counts.items())}.")
    print(f"After warm-up, memory lay between {low / 1e6:.0f} and {high / 1e6:.0f} MB, {high / low - 1:.1%} apart.")
    sys.exit(high > (1 + MAX_GROWTH) * low)


if __name__ == "__main__":
    main()
