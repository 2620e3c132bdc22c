"""Follows the tutorial of docs/experiments.md in the real window, prints its figures, and makes its picture.

    python scripts/make_experiment_picture.py

Without a screen, start it through `xvfb-run -a -s "-screen 0 1400x900x24"`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from experiment_tutorial import Biologist, follow_tutorial  # noqa: E402
from robot import Robot, scratch_user  # noqa: E402

from affseg.gui.launch import open_window  # noqa: E402
from affseg.pipelines.sample_experiment import write_sample_experiment  # noqa: E402


def main() -> None:
    with tempfile.TemporaryDirectory() as name, scratch_user(folder := Path(name)):
        truth = write_sample_experiment(folder / "experiment")
        with Robot(*open_window(folder / "simulated", device="cpu")) as robot:
            follow_tutorial(user := Biologist(robot), folder / "experiment", folder / "cells.csv")
            print(f"{user.gestures} gestures")
            for each in robot.ui.results.measure.experiment.plot.conditions:
                true = [field.ratios.mean() for stem, field in truth.items() if stem.startswith(each.condition)]
                print(f"{each.condition}: {each.mean:.3f}, and truly {np.mean(true):.3f}")
            robot.ui.context.message.emit("", False)
            robot.viewer.fit_to_view()
            robot.wait(0.5)
            Image.fromarray(robot.screenshot()).save(ROOT / "assets" / "experiment.png", optimize=True)


if __name__ == "__main__":
    main()
