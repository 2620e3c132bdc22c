"""What the inspector costs: steps a second with it open and closed, and the size of the project as training goes on.

    python benchmarks/inspector.py [--moving-mouse]

Without a screen, start it through `xvfb-run -a -s "-screen 0 1400x900x24"`. The real window trains on the simulated
epithelium. Snapshots come five times as often as by default, so that they are soon thinned out. Scoring is off, since
it would fall into some turns and not into others.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from qtpy.QtTest import QTest

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from robot import Robot, scratch_user

from affseg.gui.launch import open_window
from affseg.training.events import SnapshotTaken, Stepped

CHOICES = {"snapshots.interval": 2, "validation.interval": 10**9}
#: Whether the inspector is open in each turn. This order cancels a drift in the machine's speed.
TURNS = (False, True, True, False) * 2
SNAPSHOTS_A_TURN = 3


def next_snapshot(robot: Robot, count: int, moving_mouse: bool) -> tuple[int, float]:
    """Wait for `count` more snapshots. Returns the step of the last, and the wall clock."""
    wanted, inspector = len(robot.heard(SnapshotTaken)) + count, robot.ui.train.inspector
    rng = np.random.default_rng(0)
    while len(robot.heard(SnapshotTaken)) < wanted:
        if moving_mouse and inspector.isVisible() and inspector.shown:
            QTest.mouseMove(inspector.grid, inspector.grid.position_of(2, tuple(rng.integers(64, size=2))).toPoint())
        robot.wait(0.1)
    return robot.heard(SnapshotTaken)[-1].step, time.perf_counter()


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moving-mouse", action="store_true", help="move it over the pictures ten times a second")
    moving_mouse = parser.parse_args().moving_mouse
    paces: dict[bool, list[float]] = {False: [], True: []}
    with (
        tempfile.TemporaryDirectory() as name,
        scratch_user(Path(name)),
        Robot(*open_window(sample="epithelium", choices=CHOICES, device="cpu")) as robot,
    ):
        page, session = robot.ui.train, robot.ui.session
        robot.train_until(lambda: robot.heard(Stepped))
        robot.click(page.inspect)
        print("| Inspector | Steps a second | Snapshots taken | Kept | Project, MB |\n|---|---|---|---|---|")
        for is_open in TURNS:
            page.inspector.parent().setVisible(is_open)
            robot.wait(0.2)
            # The dock takes room from the canvas, and a smaller view would make the live outlines cheaper.
            robot.viewer.fit_to_view()
            before = next_snapshot(robot, 1, moving_mouse)
            steps, seconds = np.subtract(next_snapshot(robot, SNAPSHOTS_A_TURN, moving_mouse), before)
            paces[is_open].append(steps / seconds)
            counts = f"{len(robot.heard(SnapshotTaken))} | {len(session.inspection.steps)}"
            size = megabytes(session.project.folder)
            print(f"| {'open' if is_open else 'closed'} | {steps / seconds:.1f} | {counts} | {size:.1f} |", flush=True)
        profile = robot.heard(Stepped)[-1].profile
    print(f"\nOpen, training keeps {np.mean(paces[True]) / np.mean(paces[False]):.0%} of its steps a second.")
    print(f"Saving and snapshots take {profile['saving and snapshots'] / sum(profile.values()):.0%} of its time.")


if __name__ == "__main__":
    main()
