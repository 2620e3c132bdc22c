"""Makes the README's screenshot and the tutorial's animation: a scripted user works on a simulated H&E section.

    python scripts/make_pictures.py

Without a screen, start it through `xvfb-run -a -s "-screen 0 1400x900x24"`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

ROOT = Path(__file__).parents[1]
sys.path[:0] = str(ROOT / "tests"), str(ROOT / "benchmarks")

from robot import Robot, scratch_user  # noqa: E402
from scripted_user import Error, box_dragged_around, click_in, visible_errors  # noqa: E402

from affseg.geometry import Box  # noqa: E402
from affseg.gui.launch import open_window  # noqa: E402
from affseg.pipelines.outline import decline_sam  # noqa: E402
from affseg.simulation import modalities, shapes  # noqa: E402

SHAPE, DIAMETER, SEED = (640, 640), 22, 7
#: The user corrects this part, and the check draws its boxes from the rest.
CORNER = Box((0, 0), (300, 300))
GESTURES = 8
TOOLS = {"outline": "Outline", "reject": "Not an object", "merge": "Merge", "split": "Split"}
FILM_WIDTH, CAPTION_HEIGHT = 800, 36


class Film:
    """Frames of the canvas and the panel, each with a caption."""

    def __init__(self, robot: Robot) -> None:
        self._robot, self.caption = robot, ""
        self._frames: list[Image.Image] = []
        self._milliseconds: list[int] = []

    def shoot(self, seconds: float) -> None:
        """Add a frame that is shown for this long."""
        self._robot.wait(0.15)
        left = self._robot.canvas.mapTo(self._robot.window, self._robot.canvas.rect().topLeft()).x()
        picture = Image.fromarray(self._robot.screenshot()[26:-28, left:])
        picture.thumbnail((FILM_WIDTH, FILM_WIDTH), Image.Resampling.LANCZOS)
        frame = Image.new("RGB", (picture.width, picture.height + CAPTION_HEIGHT), "#111111")
        frame.paste(picture, (0, CAPTION_HEIGHT))
        ImageDraw.Draw(frame).text((12, CAPTION_HEIGHT / 2), self.caption, "white", ImageFont.load_default(20), "lm")
        self._frames.append(frame)
        self._milliseconds.append(round(1000 * seconds))

    def save(self, path: Path) -> None:
        # With one palette and no dithering, a pixel that stays the same takes no room in later frames.
        palette = Image.fromarray(np.vstack(self._frames[::3])).quantize(160, Image.Quantize.FASTOCTREE)
        first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in self._frames)
        first.save(path, save_all=True, append_images=rest, duration=self._milliseconds, loop=0, optimize=True)


def section_with_blood() -> tuple[np.ndarray, np.ndarray]:
    """Uint8 (y, x, RGB) and the labels of its nuclei. One blob in five is a red blood cell, and has no label."""
    rng = np.random.default_rng(SEED)
    blobs = shapes.ovals(rng, SHAPE, DIAMETER)
    is_blood = (blobs > 0) & (blobs % 5 == 0)
    nuclei = blobs * ~is_blood
    light = np.moveaxis(modalities.histology(modalities.Slide(rng, nuclei)), 0, -1)
    light[is_blood] = (0.55, 0.08, 0.15)
    return np.uint8(255 * ndimage.gaussian_filter(light, (0.8, 0.8, 0))), nuclei


def errors_in(robot: Robot, truth: np.ndarray, box: Box) -> list[Error]:
    """The errors in the outlines on screen that reach into `box`, except those that the view cuts off."""
    shown = robot.ui.session.objects.shown
    outlined = shown.segmentation.box
    found, is_inside = np.zeros_like(truth), np.zeros(truth.shape, bool)
    found[outlined.slices], is_inside[outlined.slices] = shown.objects.read(), True
    is_inside = ndimage.binary_erosion(is_inside, border_value=1)
    return [
        error for error in visible_errors(found, truth) if error.mask[box.slices].any() and is_inside[error.mask].all()
    ]


def fix(robot: Robot, error: Error, rng: np.random.Generator) -> None:
    if error.tool == "outline":
        box = box_dragged_around(error.mask, rng)
        robot.use("Outline", box.start, np.subtract(box.stop, 1))
    for target in error.targets:
        robot.use(TOOLS[error.tool], click_in(target, rng))


def teach(robot: Robot, truth: np.ndarray, film: Film) -> None:
    rng = np.random.default_rng(0)
    robot.look_at(CORNER.centre, CORNER.shape[0])
    robot.wait_for_outlines()
    film.caption = "Open a picture. The first guess takes red blood cells for nuclei."
    film.shoot(3)
    film.caption = "Click a few outlines that are right"
    errors = errors_in(robot, truth, CORNER)
    middle = truth[CORNER.grow(-60).slices]
    for label in np.setdiff1d(middle, [0, *(error.label for error in errors)])[::3][:4]:
        robot.use("Right", click_in(truth == label, rng))
        film.shoot(0.5)
    film.caption = "Click what is wrong, and the rest follows"
    for _ in range(GESTURES):
        if errors := errors_in(robot, truth, CORNER):
            fix(robot, errors[0], rng)
        film.shoot(0.8)
        robot.wait(2)
    robot.wait(6)
    film.shoot(2)


def check_count(robot: Robot, truth: np.ndarray, film: Film) -> None:
    rng = np.random.default_rng(0)
    check, group = robot.ui.session.count_check, robot.ui.teach.count_check
    film.caption = "Check a few random boxes"
    robot.click(group.start)
    while True:
        robot.wait_until(lambda: check.can_confirm or not check.is_active)
        if not check.is_active:
            break
        robot.wait(0.3)
        # One fix may mend another error too.
        for _ in errors_in(robot, truth, check.view.box):
            if errors := errors_in(robot, truth, check.view.box):
                fix(robot, errors[0], rng)
        film.shoot(0.7)
        robot.click(group.confirm)
        robot.wait(0.3)
    film.caption = "Read how far to trust the count"
    robot.viewer.fit_to_view()
    robot.wait_for_outlines()
    film.shoot(4)


def main() -> None:
    assets, (raw, truth) = ROOT / "assets", section_with_blood()
    with tempfile.TemporaryDirectory() as name, scratch_user(Path(name)):
        decline_sam()
        tifffile.imwrite(path := Path(name, "simulated H&E.tif"), raw)
        with Robot(*open_window(Path(name, "nuclei"))) as robot:
            robot.ui.pictures.opener.open([path])
            film = Film(robot)
            teach(robot, truth, film)
            Image.fromarray(robot.screenshot()).save(assets / "screenshot.png", optimize=True)
            check_count(robot, truth, film)
            film.save(assets / "click-and-learn.gif")


if __name__ == "__main__":
    main()
