"""How quickly the table of measurements answers in the real window, with 200,000 simulated objects.

    python benchmarks/table.py [OBJECTS]

The objects are squares of 10 x 10 pixels less a random margin, in a stored result that is corrected as any other is.
Without a screen, start it through `xvfb-run -a -s "-screen 0 1400x900x24"`.
"""

import math
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from machine import describe_machine
from qtpy.QtCore import QPoint, Qt, QTimer
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from fake_results import save_segmentation
from robot import Robot, scratch_user

from affseg.analysis.correcting.gestures import Stroke
from affseg.gui.launch import open_window
from affseg.inference.result import Segmentation
from affseg.ops.fragments import Edges, FragmentBoxes, FragmentGraph
from affseg.settings.schema import Settings
from affseg.store.image import Image, stored_like

SIDE, REPEATS = 10, 5


def squares(count: int) -> np.ndarray:
    across, rng = math.ceil(math.sqrt(count)), np.random.default_rng(0)
    cells = np.arange(1, across**2 + 1, dtype=np.uint64).reshape(across, 1, across, 1)
    heights, widths = rng.integers(5, SIDE + 1, (2, *cells.shape))
    is_inside = (np.arange(SIDE)[:, None, None] < heights) & (np.arange(SIDE) < widths)
    return (cells * is_inside).reshape(across * SIDE, -1)


def result_of(ids: np.ndarray, image: Image) -> Segmentation:
    """Each square is a fragment, with an edge of random strength to the next."""
    count, rng = int(ids.max()) + 1, np.random.default_rng(0)
    starts = SIDE * np.column_stack(np.divmod(np.maximum(np.arange(count) - 1, 0), len(ids) // SIDE)).astype(np.int32)
    pairs = np.column_stack([np.arange(1, count - 1), np.arange(2, count)])
    edges = Edges(pairs, 0.5 * rng.random(len(pairs)), np.full(len(pairs), float(SIDE)))
    places = FragmentBoxes(np.zeros(count, np.int32), starts, starts + SIDE)
    graph = FragmentGraph(np.bincount(ids.ravel().view(np.int64)), edges, places)
    fragments, table = stored_like(ids, image, "the fragments"), np.arange(count, dtype=np.uint32)
    return Segmentation(image, image.box, None, fragments, graph, Settings(), table)


def report(robot: Robot, name: str, action: Callable[[int], object], done: Callable[[], object], repeats: int) -> None:
    """Print the median time until it is done and drawn, and the longest for which the window did not answer."""
    ticks, seconds, timer = [time.perf_counter()], [], QTimer(timerType=Qt.TimerType.PreciseTimer)
    timer.timeout.connect(lambda: ticks.append(time.perf_counter()))
    timer.start(10)
    for repeat in range(repeats):
        start = time.perf_counter()
        action(repeat)
        robot.wait_until(done)
        QApplication.processEvents()
        seconds.append(time.perf_counter() - start)
        robot.wait(0.1)
    timer.stop()
    print(f"{name:34} {np.median(seconds):6.2f} s   longest pause {np.diff(ticks).max():5.2f} s", flush=True)


def run(robot: Robot, count: int, folder: Path) -> None:
    ids, ui, session = squares(count), robot.ui, robot.ui.session
    robot.viewer.add_image((ids % 200 + 50 * (ids > 0)).astype(np.uint8), name="raw")
    ui.layers.settle()
    robot.wait_until(lambda: ui.context.reference and not session.settings.device_job.is_running)
    result = save_segmentation(result_of(ids, ui.context.reference.image), folder / "image" / "segmentation")
    session.results.segment_job.start(lambda _: result)
    objects, gestures, measurer = session.objects, session.gestures, session.measurements
    gestures.set_starts_training(False)
    robot.wait_until(lambda: objects.result)
    robot.look_at((len(ids) / 2,) * 2, 300)
    robot.wait(2)
    print(f"{objects.result.count:,} objects in {len(ids)} x {len(ids)} pixels; {describe_machine()}")

    def is_current() -> bool:
        return measurer.is_current and not objects.is_busy

    report(robot, "Measure", lambda _: robot.click(ui.results.measure.measure), is_current, 1)
    dock, left = ui.results.measure.dock, Qt.MouseButton.LeftButton
    table, header, bar = dock.table, dock.table.horizontalHeader(), dock.table.verticalScrollBar()
    area = QPoint(header.sectionViewportPosition(1) + 20, 5)
    actions = {
        "Sort by area": lambda _: QTest.mouseClick(header.viewport(), left, pos=area),
        "Scroll": lambda n: bar.setValue(bar.maximum() * (n + 1) // REPEATS),
        "Click a row": lambda n: QTest.mouseClick(table.viewport(), left, pos=QPoint(20, 5 + n * table.rowHeight(0))),
        "Click an object": lambda n: robot.drag(np.add(robot.viewer.scene.camera.center[-2:], (0, SIDE * (n + 1)))),
        "Another histogram": lambda _: QTest.keyClick(dock.column, Qt.Key.Key_Down),
        "Table after a merge": lambda n: gestures.merge(0, [(1, 2 * n * SIDE), (1, (2 * n + 1) * SIDE)]),
        "Table after a stroke": lambda n: gestures.brush(Stroke(0, ((2 * SIDE, n * SIDE),), (4, 4))),
        "Colour by another column": lambda n: dock.column.setCurrentIndex(n) if n else dock.colour.click(),
    }
    for name, action in actions.items():
        report(robot, name, action, is_current, REPEATS)
    path = folder / "table.csv"
    report(robot, "Save CSV", lambda _: dock.save_to(path), path.exists, 1)


def main() -> None:
    with tempfile.TemporaryDirectory() as name, scratch_user(Path(name)), Robot(*open_window(None)) as robot:
        run(robot, int(sys.argv[1]) if sys.argv[1:] else 200_000, Path(name))


if __name__ == "__main__":
    main()
