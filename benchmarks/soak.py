"""Whether memory and the project's size stay flat over as much work as two hours in the real window would bring.

    python benchmarks/soak.py [--out FOLDER]

A scripted user pages through simulated pictures, moves the view and outlines cells, while training never rests. To save
time, the pictures and the network are small, and all that goes by the clock comes far more often. The first
fifth of the work is warm-up. Each reading is added to OUT/soak.csv as it is taken.
Without a screen, start it through `xvfb-run -a -s "-screen 0 1400x900x24"`, and set `LP_NO_RAST=1`, or Mesa
spends much of the time drawing on the processor.
"""

import argparse
import contextlib
import csv
import itertools
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import tifffile
from skimage.measure import regionprops

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from robot import Robot, scratch_user

from affseg import simulation
from affseg.gui.launch import open_window
from affseg.session.preview import Previewed
from affseg.training import loop
from affseg.training.events import SnapshotTaken

#: Two hours have a preview every 5 s, a snapshot every 10, a gesture every 15, a checkpoint every 30, and a change of
#: picture every 60.
TWO_HOURS = {"previews": 1440, "snapshots": 720, "gestures": 480, "checkpoints": 240, "changes of picture": 120}
PICTURES, SHAPE = 6, (192, 192)
CHOICES = {"network.width": 8, "network.depth": 2, "training.batch": 2, "snapshots.interval": 0.1}
CHECKPOINT_SECONDS = 2.0
WARM_UP_SHARE, MAX_GROWTH = 0.2, 0.1


def size_of(project: Path) -> int:
    total = 0
    # Training replaces files and folders meanwhile. os.walk goes on past a folder that has vanished.
    for folder, _, names in os.walk(project):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += Path(folder, name).stat().st_size
    return total


def share_done(counts: Counter[str], names: Iterable[str] = TWO_HOURS) -> float:
    return min(counts[name] / TWO_HOURS[name] for name in names)


def work(robot: Robot, truths: list[np.ndarray], counts: Counter[str]) -> Iterator[None]:
    """Each round turns to another picture, outlines a few cells in several views, and waits for the other counts."""
    rng, session = np.random.default_rng(0), robot.ui.session
    for picture, truth in itertools.cycle(list(zip(session.data.pictures, truths, strict=True))):
        robot.ui.layers.turn_to(picture)
        counts["changes of picture"] += 1
        for cell in rng.choice(np.array(regionprops(truth), object), 4):
            robot.look_at(cell.centroid, rng.uniform(120, 400))
            robot.move_to(cell.centroid)
            robot.draw_around(truth == cell.label)
            counts["gestures"] += 1
        while share_done(counts) < share_done(counts, ["gestures"]):
            robot.wait(0.05)
            counts.update(previews=len(robot.heard(Previewed)), snapshots=len(robot.heard(SnapshotTaken)))
            robot.forget_heard()
            if not session.training.is_running:
                raise RuntimeError(f"Training has ended. The panel says: {robot.panel.message.text()!r}")
        yield


def readings(folder: Path) -> Iterator[dict[str, float]]:
    """One after each round, until all of `TWO_HOURS` is done."""
    specimens = [simulation.epithelium(SHAPE, seed=seed) for seed in range(PICTURES)]
    paths = [folder / f"{number}.tif" for number in range(PICTURES)]
    for path, specimen in zip(paths, specimens, strict=True):
        tifffile.imwrite(path, specimen.raw)
    counts, write_checkpoint = Counter(dict.fromkeys(TWO_HOURS, 0)), loop.write_checkpoint

    def counting(*arguments: object) -> None:
        counts["checkpoints"] += 1
        write_checkpoint(*arguments)

    with (
        mock.patch.multiple(loop, _CHECKPOINT_SECONDS=CHECKPOINT_SECONDS, write_checkpoint=counting),
        mock.patch.multiple("affseg.session.preview", _SHARE=1, _MAX_REST_SECONDS=0.1, _HEAD_START_SECONDS=0),
        Robot(*open_window(folder / "project", choices=CHOICES, device="cpu")) as robot,
    ):
        robot.ui.pictures.opener.open(paths)
        start = time.monotonic()
        for _ in work(robot, [specimen.labels for specimen in specimens], counts):
            done = share_done(counts)
            yield {
                "done": round(done, 3),
                "seconds": round(time.monotonic() - start),
                "memory MB": psutil.Process().memory_info().rss // 10**6,
                "project MB": round(size_of(folder / "project") / 1e6, 1),
                "threads": threading.active_count(),
                **counts,
            }
            if done >= 1:
                return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("benchmark-output"))
    out, memory = parser.parse_args().out, []
    out.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as name,
        scratch_user(Path(name)),
        (out / "soak.csv").open("w", newline="", buffering=1) as log,
    ):
        for number, reading in enumerate(readings(Path(name))):
            csv.writer(log).writerows([reading.values()] if number else [reading.keys(), reading.values()])
            if reading["done"] >= WARM_UP_SHARE:
                memory.append(reading["memory MB"])
    low, high = min(memory), max(memory)
    print(", ".join(f"{name} {value}" for name, value in reading.items()))
    print(f"After warm-up, memory lay between {low} and {high} MB, {high / low - 1:.1%} apart.")
    sys.exit(high > (1 + MAX_GROWTH) * low)


if __name__ == "__main__":
    main()
