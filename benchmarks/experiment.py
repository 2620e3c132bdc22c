"""How long the window takes over each step in an experiment of many small simulated pictures.

    python benchmarks/experiment.py 2000

The pictures have two channels of 64 x 64 pixels and are segmented by a threshold, so the times are those of the list
and the project, and not of a network. Without a screen, start it through `xvfb-run -a`.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tifffile
from machine import describe_machine

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from experiment_tutorial import Biologist
from robot import Robot, scratch_user

from affseg.gui.launch import open_window
from affseg.simulation.translocation import translocation

SEGMENTED = 200


@contextlib.contextmanager
def timed(step: str) -> Iterator[None]:
    began = time.process_time()
    yield
    print(f"| {step} | {time.process_time() - began:.2f} |", flush=True)


def write_plate(folder: Path, pictures: int) -> None:
    raw, rng = translocation(1, (64, 64)).raw, np.random.default_rng(0)
    folder.mkdir()
    for number in range(pictures):
        site, well = divmod(number, 96)
        for channel, plane in enumerate(rng.poisson(raw).astype(np.uint16), 1):
            tifffile.imwrite(folder / f"p_{'ABCDEFGH'[well // 12]}{well % 12 + 1:02}_s{site + 1}_w{channel}.tif", plane)


def work(robot: Robot, folder: Path) -> None:
    user, ui, data = Biologist(robot), robot.ui, robot.ui.session.data
    robot.wait_until(lambda: (job := ui.session.settings.device_job).threads and not job.is_running)
    robot.pick(ui.teach.first_guess.method, "threshold")
    with timed("Find and group the files"):
        grouping = user.open_experiment(folder / "plate")
    with timed("Add them, and show the first"):
        user.click(grouping.add)
    robot.wait_for_outlines()
    robot.wait(1)
    with timed("Turn to the next picture"):
        robot.click(ui.pictures.next)
    with timed("Change a condition"):
        robot.type(ui.images.condition, "control")
    with timed(f"Segment {SEGMENTED} of them"):
        robot.click(ui.results.all)
        robot.wait_until(lambda: data.pictures[SEGMENTED].count is not None, 600)
    robot.click(ui.results.cancel)
    robot.wait_until(lambda: not ui.session.segmenting_blocker)
    with timed("Measure those, and look for results of the rest"):
        user.measure_all()
    with timed("Bring the table up to date after a correction"):
        robot.dab((32, 32))
        user.wait_for_table()
    with timed("Add a kind of object, and open it"):
        robot.panel.open_kind(ui.session.kinds.add("nuclei", (0,)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=int)
    print(f"{describe_machine()}\n\n| Step | CPU seconds |\n|---|---|")
    with tempfile.TemporaryDirectory() as name, scratch_user(folder := Path(name)):
        write_plate(folder / "plate", parser.parse_args().pictures)
        with Robot(*open_window(device="cpu")) as robot:
            robot.ui.teach.tools.learns.setChecked(False)
            work(robot, folder)


if __name__ == "__main__":
    main()
