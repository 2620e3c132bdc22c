"""Score against gestures: a scripted user works in a session without a window, while the network trains.

    python benchmarks/gestures.py DATA [--only NAME ...] [--users NAME ...] [--split test] [--seeds 1]

DATA holds zarr stores of flat pictures, each with `train`, `val` and `test`, and in those `raw` and `labels`. The user
sees the truth of `train`. Time is counted in training steps, on one thread, so a run can be repeated exactly. Finished
runs are added to OUT/gestures.jsonl and are not made again. They are printed as a table, and drawn in OUT/gestures.png.
"""

import argparse
import itertools
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import scripted_user as hand
import torch
from machine import describe_machine
from matplotlib.figure import Figure
from matplotlib.image import imsave
from results_log import resumed
from skimage.segmentation import mark_boundaries

import affseg
from affseg.analysis.correcting.gestures import Stroke
from affseg.errors import NoObjectsError
from affseg.geometry import Box, Shape
from affseg.inference.view import segment_box
from affseg.network.outputs import WATERSHED_INPUTS
from affseg.ops.metrics import Overlaps, score
from affseg.pipelines.datatypes import View
from affseg.pipelines.models import ModelWord
from affseg.pipelines.pictures import ProjectPicture
from affseg.progress import NO_MONITOR
from affseg.session.jobs import Ended, Job
from affseg.session.session import Session
from affseg.training.control import TrainingControl
from affseg.training.events import LabelsRead

UNSEEN = ("ecoli_phase", "glioma_he", "cornea_endothelium", "mito_sbem", "nuclei_u2os_3t3")
#: The steps that the window takes in the 2 s of a gesture, on one core; and in the 0.4 s of a polygon's corner.
STEPS_PER_GESTURE, STEPS_PER_CORNER = 20, 4
#: In pixels: as much of a picture as is outlined while training runs.
VIEW = (640, 640)
#: The user turns to another picture after so many fixes, or polygons.
PER_VIEW = 5


class Turnstile(threading.Event):
    """In the place of `TrainingControl.may_step`: it lets training through for a number of steps."""

    def __init__(self) -> None:
        super().__init__()
        self.allowed: float = 0
        self._asked = 0
        self._changed = threading.Condition()

    @property
    def is_used_up(self) -> bool:
        return self._asked > self.allowed

    def allow(self, steps: float) -> None:
        with self._changed:
            self.allowed += steps
            self._changed.notify()

    def wait(self, timeout: float | None = None) -> bool:
        with self._changed:
            self._asked += 1
            return self._changed.wait_for(lambda: not self.is_used_up)


class CountedControl(TrainingControl):
    def __init__(self) -> None:
        super().__init__()
        self.may_step = Turnstile()


class OutOfGestures(Exception):
    """The last score has been taken."""


class Sitting:
    """One user's work on one data set. Points and boxes are those of the view."""

    def __init__(self, store: Path, folder: Path, seed: int, split: str, scored_at: Sequence[int]) -> None:
        self.rng = np.random.default_rng(seed)
        self.gestures = 0
        #: The gestures so far, ap50, and found over true objects.
        self.curve: list[tuple[int, float, float]] = []
        #: Where to save the view each time that the model is scored.
        self.pictures: Path | None = None
        self._store, self._split, self._scored_at = store, split, scored_at
        self._raw, self._labels = affseg.open_image(store / "train/raw"), affseg.open_labels(store / "train/labels")
        self._has_objects = True
        self._looked_at: object = None
        # As it is installed, without the extra.
        with mock.patch("affseg.pipelines.outline.find_sam", return_value=None):
            self.session = session = Session(folder)
        session.jobs.delivered.connect(self._note)
        session.settings.set_device("cpu")
        session.settings.choose({"training.seed": seed, "snapshots.interval": 0})
        picture = ProjectPicture.of(store.stem, self._raw)
        session.data.add([picture])
        session.data.show(picture)
        session.first_guess.set_method(ModelWord.GENERAL)
        # The steps of a gesture already allow for the preview's share of the time.
        session.preview.worker.throttle.allows_refresh = lambda _: True
        self._wait(lambda: session.model.can_segment)

    def run(self, user: Callable[["Sitting"], None]) -> None:
        training = self.session.training
        try:
            with (
                mock.patch("affseg.session.training.TrainingControl", CountedControl),
                # Labels are read after every step, and not by the clock.
                mock.patch("affseg.training.supervised_loop._EDIT_SECONDS", 0),
            ):
                if 0 in self._scored_at:
                    self._score()
                user(self)
        except OutOfGestures:
            pass
        finally:
            if training.is_running:
                training.job.cancel()
                training.control.may_step.allow(np.inf)
            self.session.close()

    def views(self) -> Iterator[View]:
        """Look at one picture after another, for ever, in a random order; of a large one, at a random part."""
        whole = self._raw.box
        for sample in itertools.cycle(self.rng.permutation(self._raw.samples).tolist()):
            box = Box.around(self.rng.integers(whole.shape).tolist(), VIEW).moved_into(whole) & whole
            self.view = View(self._raw, sample, box)
            self.truth = self._labels.read(box, sample).astype(np.int64)
            yield self.view

    def look(self) -> np.ndarray:
        """The objects on screen, once the outlines are those of the present weights."""
        session, view = self.session, self.view
        if self._looked_at != (view, session.model.source.version):
            before = session.preview.segmentation
            session.look_at(view)
            self._wait(lambda: (shown := session.objects.shown) and shown.segmentation is not before)
            session.look_at(None)
            self._looked_at = view, session.model.source.version
        return self.shown()

    def shown(self) -> np.ndarray:
        return self.session.objects.shown.objects.read().astype(np.int64)

    def do(self, gesture: Callable[[], None], clicks: int = 1, steps_per_click: int = STEPS_PER_GESTURE) -> bool:
        """Make a gesture of so many `clicks` or drags while training runs. Returns whether it was carried out."""
        for _ in range(clicks - 1):
            self._spend(steps_per_click)
        before = self.session.gestures.to_undo
        gesture()
        self._wait(lambda: not self.session.objects.is_busy)
        self._spend(steps_per_click)
        return self.session.gestures.to_undo is not before

    def point(self, point: Shape) -> Shape:
        return tuple(np.add(point, self.view.box.start).tolist())

    def place(self, box: Box) -> View:
        return View(self._raw, self.view.sample, box.shift(self.view.box.start))

    def stroke(self, path: np.ndarray, radius: float) -> Stroke:
        return Stroke(self.view.sample, tuple(map(self.point, path)), (radius, radius))

    def _spend(self, steps: int) -> None:
        """Count a gesture, and train for as long as it takes."""
        training = self.session.training
        if training.is_running:
            self._wait(self._is_training_waiting)
            training.control.may_step.allow(steps)
            self._wait(self._is_training_waiting)
        self.gestures += 1
        if self.gestures in self._scored_at:
            self._score()
        if self.gestures == max(self._scored_at):
            raise OutOfGestures

    def _is_training_waiting(self) -> bool:
        training = self.session.training
        return not (training.is_running and self._has_objects) or training.control.may_step.is_used_up

    def _score(self) -> None:
        raw, labels = (self._store / self._split / name for name in ("raw", "labels"))
        image, truth = affseg.open_image(raw), affseg.open_labels(labels)
        predictor = self.session.model.source_for_any_image.require().get_predictor(image, NO_MONITOR)
        tables = []
        for sample in range(image.samples):
            found = segment_box(predictor, image.box, sample, WATERSHED_INPUTS).objects.read()
            tables.append(Overlaps.count(truth.read(sample=sample), found))
        scores = score(tables)
        self.curve.append((self.gestures, scores.ap50, (scores.found + scores.extra) / scores.objects))
        if self.pictures and self.gestures:
            self._save_picture(self.pictures.with_name(f"{self.pictures.name}-{self.gestures}.png"))

    def _save_picture(self, path: Path) -> None:
        """The view, with the truth in green and the outlines in red."""
        grey = self._raw.read(self.view.box, self.view.sample).mean(0)
        picture = np.interp(grey, np.percentile(grey, [1, 99.8]), [0, 1])
        for labels, colour in ((self.truth, (0, 1, 0)), (self.look(), (1, 0, 0))):
            picture = mark_boundaries(picture, labels, colour, mode="inner")
        imsave(path, picture)

    def _wait(self, condition: Callable[[], object]) -> None:
        self.session.poll()
        while not condition():
            time.sleep(0.01)
            self.session.poll()

    def _note(self, job: Job, event: object) -> None:
        """A gesture may be refused, and is then spent in vain. Any other failure ends the run."""
        if isinstance(event, LabelsRead):
            self._has_objects = event.objects > 0
        elif isinstance(event, Ended) and event.error:
            if job is not self.session.objects.job and not isinstance(event.exception, NoObjectsError):
                raise RuntimeError(event.error)
            print(f"Gesture {self.gestures + 1} was refused: {event.error}", file=sys.stderr)


def fix(sitting: Sitting, error: hand.Error) -> None:
    """Use the tool that comes to mind. If the object is still wrong, undo that, and try Outline and then the Brush."""
    gestures, rng, sample = sitting.session.gestures, sitting.rng, sitting.view.sample
    clicks = [sitting.point(hand.click_in(target, rng)) for target in error.targets]
    tools = {
        "reject": (lambda: gestures.reject(sample, clicks[0]), 1),
        "merge": (lambda: gestures.merge(sample, clicks), 2),
        "split": (lambda: gestures.split(sample, clicks), 2),
        "outline": (lambda: gestures.outline(sitting.place(hand.box_dragged_around(error.mask, rng))), 1),
        # One drag, but a slow one.
        "brush": (lambda: gestures.brush(sitting.stroke(hand.closed_path(hand.polygon_around(error.mask, rng)), 0)), 2),
    }
    for tool in dict.fromkeys([error.tool, "outline", "brush"]):
        is_done = sitting.do(*tools[tool])
        if not error.label or hand.is_matched(error.label, sitting.shown(), sitting.truth):
            return
        if is_done:
            sitting.do(gestures.undo)


def fixing_user(sitting: Sitting, *, completes: bool) -> None:
    """Fix a few errors in each view. One who `completes` then drags "Box is complete" where all is right."""
    for view in sitting.views():
        # What the edge of the view cuts off cannot be judged, and no error is tried twice.
        is_passed_over = np.zeros(view.box.shape, bool)
        for axis, side in view.box.inner_faces(view.image.box):
            is_passed_over.swapaxes(0, axis)[side] = True
        for _ in range(PER_VIEW):
            errors = hand.visible_errors(sitting.look(), sitting.truth)
            if not (error := next((each for each in errors if not is_passed_over[each.mask].any()), None)):
                break
            fix(sitting, error)
            is_passed_over |= error.mask
        if completes and (
            box := hand.box_without_errors(hand.visible_errors(sitting.look(), sitting.truth), sitting.truth)
        ):
            sitting.do(partial(sitting.session.gestures.complete, sitting.place(box)))


def painting_user(sitting: Sitting) -> None:
    """Click polygons around groups of neighbours, and brush a stroke of background for every two of them."""
    gestures, rng, polygons = sitting.session.gestures, sitting.rng, itertools.count()
    for _ in sitting.views():
        for label in hand.neighbouring_objects(sitting.truth, PER_VIEW, rng):
            corners = hand.polygon_around(sitting.truth == label, rng)
            loop = sitting.stroke(hand.closed_path(corners), 0)
            sitting.do(partial(gestures.brush, loop), len(corners), STEPS_PER_CORNER)
            if next(polygons) % 2 == 0 and len(path := hand.background_path(sitting.truth, rng)):
                sitting.do(partial(gestures.mark_background, sitting.stroke(path, hand.STROKE_RADIUS)))


#: Each user, and the gestures after which their model is scored.
USERS = {
    "fixes and completes": (partial(fixing_user, completes=True), (0, 1, 3, 8, 15, 30, 60)),
    "only fixes": (partial(fixing_user, completes=False), (0, 1, 3, 8, 15, 30, 60)),
    "polygons and strokes": (painting_user, (0, 15, 30, 60, 120)),
}


def measure(options: argparse.Namespace, done: list[dict]) -> Iterator[dict]:
    for data, user, seed in itertools.product(options.only, options.users, range(options.seeds)):
        run = {"data": data, "user": user, "seed": seed, "split": options.split}
        if any(run.items() <= row.items() for row in done):
            continue
        script, scored_at = USERS[user]
        with tempfile.TemporaryDirectory(dir=options.out) as folder:
            scored_at = [gestures for gestures in scored_at if gestures <= options.gestures]
            sitting = Sitting(options.data / f"{data}.zarr", Path(folder) / "project", seed, options.split, scored_at)
            sitting.pictures = options.out / f"{data}-{user}-{seed}" if options.pictures else None
            sitting.run(script)
        yield run | {"curve": sitting.curve}


def mean_curves(rows: list[dict]) -> dict[str, dict[str, dict[int, np.ndarray]]]:
    """ap50 and count, as means over seeds: by data, then by user, then by gestures. "Mean" has the count's error."""
    runs: dict = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for row in rows:
        for gestures, *figures in row["curve"]:
            runs[row["data"]][row["user"]][gestures].append(figures)
    curves: dict = defaultdict(lambda: defaultdict(dict))
    across: dict = defaultdict(list)
    for data, users in runs.items():
        for user, points in users.items():
            for gestures, figures in points.items():
                ap50, count = curves[data][user][gestures] = np.mean(figures, axis=0)
                across[user, gestures].append((ap50, abs(count - 1)))
    for (user, gestures), figures in across.items():
        if len(figures) == len(runs):
            curves["Mean"][user][gestures] = np.mean(figures, axis=0)
    return curves


def print_table(rows: list[dict]) -> None:
    print(f"{describe_machine()}. ap50 after so many gestures, with the count, or with how far it is off.\n")
    columns = sorted({point[0] for row in rows for point in row["curve"]})
    print("| Data | User |", " | ".join(map(str, columns)), "|")
    print("|---" * (len(columns) + 2) + "|")
    for data, users in mean_curves(rows).items():
        for user, points in users.items():
            cells = ("{:.3f} ({:.2f})".format(*points[n]) if n in points else "" for n in columns)
            print("|", " | ".join([data, user, *cells]), "|")


def draw(rows: list[dict], path: Path) -> None:
    curves = mean_curves(rows)
    figure = Figure((9, 5), layout="constrained")
    panels = figure.subplots(2, -(-len(curves) // 2), sharex=True, sharey=True, squeeze=False).ravel()
    for axes, (data, users) in zip(panels, curves.items(), strict=False):
        for user, points in users.items():
            colour = f"C{list(USERS).index(user)}"
            axes.plot(list(points), [ap50 for ap50, _ in points.values()], "o-", color=colour, label=user, markersize=3)
        axes.set(title=data, ylim=(0, 1), xticks=(0, 15, 30, 60, 120))
        axes.grid(alpha=0.3)
    panels[len(curves) - 1].legend(loc="lower right", fontsize="small")
    figure.supxlabel("clicks and drags")
    figure.supylabel("ap50, higher is better")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", default=UNSEEN, metavar="NAME", help="the stores to use, without .zarr")
    parser.add_argument("--users", nargs="*", default=USERS, choices=USERS)
    parser.add_argument("--split", choices=["val", "test"], default="val", help="test is for reporting only")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--gestures", type=int, default=120, help="end each run by then")
    parser.add_argument("--pictures", action="store_true", help="also save the user's view whenever it scores")
    parser.add_argument("--out", type=Path, default=Path("benchmark-output"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.out.mkdir(parents=True, exist_ok=True)
    rows = resumed(options.out / "gestures.jsonl", lambda done: measure(options, done))
    rows = [row for row in rows if row["split"] == options.split]
    print_table(rows)
    draw(rows, options.out / "gestures.png")


if __name__ == "__main__":
    main()
