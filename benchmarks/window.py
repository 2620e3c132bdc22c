"""How quickly the real window answers while it trains, with default settings on the simulated 2D sample.

    python benchmarks/window.py

Without a screen, start it through `xvfb-run -a -s "-screen 0 1400x900x24"`. Mesa then draws on the processor; with
`LP_NO_RAST=1` it leaves out the work that a graphics card would do.
"""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import zarr
from qtpy.QtCore import Qt, QTimer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import tifffile
from robot import Robot, scratch_user

import affseg
from affseg import simulation
from affseg.gui.launch import open_window
from affseg.session.preview import Previewed
from affseg.training.events import Stepped

TRAINING_SECONDS, TURNS = 30, 5
#: Of the mouse, in a stroke and between two.
MOVES = 50
HUGE = (1000, 4096, 4096)


#: For processes of their own, in which nothing of ours has been imported. Each prints seconds.
OPEN_THE_PANEL = """
import sys, time, napari, napari.settings, tifffile
from qtpy.QtWidgets import QApplication
napari.settings._SETTINGS = napari.settings.NapariSettings(config_path=None)
viewer = napari.Viewer()
viewer.add_image(tifffile.imread(sys.argv[1]))
QApplication.processEvents()
start = time.perf_counter()
panel = viewer.window.add_plugin_dock_widget("napari-affseg", "Train and segment")[1]
QApplication.processEvents()
drawn = time.perf_counter()
while not panel.ui.session.objects.shown:
    QApplication.processEvents()
    time.sleep(0.01)
print(drawn - start, time.perf_counter() - start)
viewer.close()
"""
IMPORT_TORCH = "import time; start = time.perf_counter(); import torch; print(time.perf_counter() - start)"


def opening_seconds(folder: Path) -> np.ndarray:
    """Until the panel is drawn, until it outlines a picture, and for importing torch alone. Medians of three."""
    tifffile.imwrite(path := folder / "first.tif", simulation.epithelium((512, 512)).raw)

    def seconds_of(code: str) -> list[float]:
        return list(map(float, subprocess.check_output([sys.executable, "-c", code, path]).splitlines()[-1].split()))

    return np.median([seconds_of(OPEN_THE_PANEL) + seconds_of(IMPORT_TORCH) for _ in range(3)], axis=0)


def next_step(robot: Robot) -> tuple[int, float]:
    """The next step that the panel hears of, and the time on the wall clock."""
    reports = len(robot.heard(Stepped))
    robot.wait_until(lambda: len(robot.heard(Stepped)) > reports)
    return robot.heard(Stepped)[-1].point.step, time.perf_counter()


def loading_seconds(robot: Robot) -> float:
    """How long torch goes on loading in the background. A Train that is pressed meanwhile waits for it."""
    opened = time.perf_counter()
    robot.wait_until(lambda: (job := robot.ui.session.settings.device_job).threads and not job.is_running)
    return time.perf_counter() - opened


def first_outlines(robot: Robot) -> float:
    """Seconds from pressing Train until the outlines are those of the network that is being trained."""
    robot.wait_until(lambda: "objects" in robot.ui.teach.checks.counts.text() and robot.ui.session.objects.shown)
    pressed = time.perf_counter()
    robot.click(robot.ui.training.train)
    robot.wait_until(lambda: robot.heard(Stepped) and is_trained(robot) and robot.ui.session.objects.shown)
    return time.perf_counter() - pressed


def is_trained(robot: Robot) -> bool:
    return any(0 < preview.step <= robot.heard(Stepped)[-1].point.step for preview in robot.heard(Previewed))


def first_guess_delays(folder: Path) -> list[float]:
    """Seconds from opening each of some files of 512 x 512 until it is outlined, once torch has loaded."""
    delays = []
    with Robot(*open_window(device="cpu")) as robot:
        loading_seconds(robot)
        for seed in range(5):
            path = folder / f"{seed}.tif"
            tifffile.imwrite(path, simulation.epithelium((512, 512), seed=seed).raw)
            robot.forget_heard()
            opened = time.perf_counter()
            robot.ui.pictures.opener.open([path])
            robot.wait_until(lambda: robot.heard(Previewed))
            delays.append(time.perf_counter() - opened)
            robot.wait(1)
    return delays


def timer_gaps(robot: Robot) -> tuple[np.ndarray, float]:
    """The seconds between the ticks of a 10 ms timer, and the share of that time which the preview took."""
    ticks, timer, preview = (
        [],
        QTimer(interval=10, timerType=Qt.TimerType.PreciseTimer),
        robot.ui.session.preview.worker.throttle,
    )
    timer.timeout.connect(lambda: ticks.append(time.perf_counter()))
    taken = preview.seconds_taken
    timer.start()
    robot.wait(TRAINING_SECONDS)
    timer.stop()
    return np.diff(ticks), (preview.seconds_taken - taken) / TRAINING_SECONDS


def pace_in_turns(robot: Robot) -> tuple[float, float]:
    """Steps a second of the window's training, and of the bare network while that pauses."""
    # Only now, since importing it loads torch, whose loading is timed.
    from speed import on_a_fixed_batch, rate

    session, paces = robot.ui.session, []
    trainer = session.training.control.live
    bare = on_a_fixed_batch(session.data.training[0], trainer.info, trainer.device)
    for _ in range(TURNS):
        before = next_step(robot)
        robot.wait(TRAINING_SECONDS / TURNS)
        pace = np.divide(*np.subtract(next_step(robot), before))
        robot.click(robot.ui.training.pause)
        robot.wait(1.5)
        # A thread that has used torch slows the others for as long as it lives.
        with ThreadPoolExecutor(1) as thread:
            paces.append((pace, thread.submit(rate, bare.step, trainer.device, 2).result()))
        robot.click(robot.ui.training.pause)
    return tuple(np.mean(paces, axis=0))


def pace_while_painting(robot: Robot) -> float:
    """Steps a second while the mouse never rests: it moves to a cell, draws around that, and moves on."""
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, MOVES)
    ring = 12 * np.column_stack([np.sin(angles), np.cos(angles)])

    def paint() -> None:
        centre = rng.uniform(60, 400, 2)
        for pixel in np.linspace(centre - 40, centre, MOVES):
            robot.move_to(pixel)
        robot.use("Brush", *(centre + ring))

    # The first stroke adds a painting to the data, with which training starts again.
    paint()
    robot.wait(5)
    before = next_step(robot)
    while time.perf_counter() < before[1] + TRAINING_SECONDS:
        paint()
    return np.divide(*np.subtract(next_step(robot), before))


def pan_delays(robot: Robot) -> list[float]:
    """Seconds from each pan until a 512 x 512 view is outlined. The image is the sample, tiled to make room to pan."""
    sample = robot.ui.context.reference.layer
    robot.viewer.add_image(
        np.tile(simulation.epithelium().raw, (3, 3)), name="tiled", scale=sample.scale, units=sample.units
    )
    robot.ui.layers.settle()
    delays = []
    for centre in [(700, 700), (400, 900), (1000, 500), (600, 1100), (1100, 1100), (400, 400)]:
        robot.wait(2)
        moved = time.perf_counter()
        robot.look_at(centre, 512 * robot.viewer.canvas.size[0] / min(robot.viewer.canvas.size))
        robot.wait_for_outlines()
        delays.append(time.perf_counter() - moved)
    return delays


def stroke_delays(folder: Path) -> list[float]:
    """Seconds from the end of a stroke 300 pixels long until it shows, on a project of the size `HUGE`."""
    zarr.create_array(folder / "huge.zarr", shape=HUGE, dtype="u1", chunks=(1, 1024, 1024))
    delays = []
    with Robot(*open_window(raw=affseg.open_image(folder / "huge.zarr"))) as robot:
        loading_seconds(robot)
        robot.ui.teach.tools.learns.setChecked(False)
        robot.look_at((2000, 2050), 500)
        robot.take_up("Brush")
        for y in range(1900, 2100, 37):
            robot.wait(1)
            robot.drag((y, 1900), (y, 2200))
            released = time.perf_counter()
            robot.settle()
            delays.append(time.perf_counter() - released)
    return delays


def new_project_seconds(robot: Robot) -> float:
    """For how long Project > New holds the window up."""
    chosen = time.perf_counter()
    robot.choose_from_menu("New")
    return time.perf_counter() - chosen


def main() -> None:
    with tempfile.TemporaryDirectory() as name, scratch_user(Path(name)):
        with Robot(*open_window(sample="epithelium", device="cpu")) as robot:
            loading = loading_seconds(robot)
            first = first_outlines(robot)
            gaps, share = timer_gaps(robot)
            pace, alone = pace_in_turns(robot)
            painting = pace_while_painting(robot)
            pans = pan_delays(robot)
            leaving = new_project_seconds(robot)
        guesses = first_guess_delays(Path(name))
        strokes = stroke_delays(Path(name))
        drawn, outlined, importing = opening_seconds(Path(name))
    rows = [
        ("Opening the panel in an open viewer, in a fresh process", drawn, 1, "s"),
        (
            f"From opening it to outlines ({outlined:.1f} s), against importing torch",
            outlined / importing,
            1.5,
            "times",
        ),
        (f"First guess after opening 512 x 512, slowest of {len(guesses)}", max(guesses), 1.5, "s"),
        ("First outlines after pressing Train", first, 5, "s"),
        (f"Preview of a 512 x 512 view after a pan, slowest of {len(pans)}", max(pans), 1, "s"),
        ("Gap between ticks of a 10 ms timer, 99th percentile", 1000 * np.percentile(gaps, 99), 100, "ms"),
        ("Gap between ticks of a 10 ms timer, longest", 1000 * gaps.max(), 300, "ms"),
        ("Share of the training time that the preview takes", 100 * share, 25, "%"),
        (f"A stroke on 4096 x 4096 x 1000, until it shows, median of {len(strokes)}", np.median(strokes), 0.3, "s"),
        ("Project > New, while it trains", leaving, 1, "s"),
    ]
    print("| Measurement | Measured | Target | Met |\n|---|---|---|---|")
    for title, value, target, unit in rows:
        print(f"| {title} | {value:.3g} {unit} | at most {target} {unit} | {'yes' if value <= target else 'no'} |")
    title = f"Steps a second with the window and preview ({pace:.1f}) against a fixed batch ({alone:.1f})"
    print(f"| {title} | {100 * pace / alone:.3g} % | at least 70 % | {'yes' if pace >= 0.7 * alone else 'no'} |")
    print(f"| The same while the user paints ({painting:.1f}) | {100 * painting / alone:.3g} % | | |")
    print(f"\nTorch had loaded {loading:.1f} s after the window opened. Train was pressed after the first guess.")


if __name__ == "__main__":
    main()
