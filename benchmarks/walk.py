"""A long random walk of panel and viewer actions in the real window, during training, on simulated data.

    python benchmarks/walk.py --sample 3d --actions 2000 --seed 1

It goes on after a fault, and prints each distinct one with the actions that led to it. If one action takes five
minutes, it prints where every thread stands, and ends. Without a screen, start it through
`xvfb-run -a -s "-screen 0 1400x900x24"`. QT_API=pyqt6 chooses PyQt6.
"""

import argparse
import faulthandler
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from random_user import SAMPLES, RandomUser
from robot import Robot, scratch_user

from affseg.gui.launch import open_window

HANG_SECONDS = 300


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sample", choices=SAMPLES, default="2d")
    parser.add_argument("--actions", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    arguments, told = parser.parse_args(), set()

    def tell(action: str) -> None:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        print(action, flush=True)
        for kind in list(user.faults):
            if kind not in told:
                told.add(kind)
                print(f"FAULT: {kind}\n{user.faults[kind]}", flush=True)

    faulthandler.enable()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        with scratch_user(folder / "user"), Robot(*open_window(device="cpu"), size=(900, 700)) as robot:
            user = RandomUser(robot, folder, arguments.sample, arguments.seed)
            user.walk(arguments.actions, tell)
    tell(", ".join(f"{name}: {count}" for name, count in user.counts.most_common()))
    print(f"{len(user.faults)} distinct faults in {arguments.actions} actions")
    return int(bool(user.faults))


if __name__ == "__main__":
    sys.exit(main())
