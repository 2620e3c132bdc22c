"""Makes the pictures in assets/ from the real window: a scripted user works on the simulated epithelium.

    python scripts/make_pictures.py

Without a screen, start it through `xvfb-run -a -s "-screen 0 1400x900x24"`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from skimage.measure import regionprops

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from robot import Robot, scratch_user  # noqa: E402

from affseg import simulation  # noqa: E402
from affseg.gui.launch import open_window  # noqa: E402
from affseg.training.events import Validated  # noqa: E402

CENTRE, HEIGHT = (256, 256), 340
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


def paint_cell(robot: Robot, truth: np.ndarray, label: int) -> None:
    robot.outline(truth == label)
    robot.press("N")


def cells_in_view(truth: np.ndarray) -> list[int]:
    """Their ids, in a fixed random order."""
    near = [cell.label for cell in regionprops(truth) if np.abs(np.subtract(cell.centroid, CENTRE)).max() < HEIGHT / 3]
    return np.random.default_rng(0).permutation(near).tolist()


def worst_cell(robot: Robot, truth: np.ndarray, candidates: list[int]) -> int:
    """The one that the live outlines match least well."""
    shown = robot.ui.session.preview.segmentation
    objects, true = shown.objects.read(), truth[shown.box.slices]

    def overlap(label: int) -> float:
        found = objects == np.bincount(objects[true == label]).argmax()
        return (found & (true == label)).sum() / (found | (true == label)).sum()

    return min(candidates, key=overlap)


def paint_and_learn(robot: Robot) -> Film:
    ui, film, truth = robot.ui, Film(robot), simulation.epithelium().labels
    robot.viewer.layers.remove("epithelium labels")
    robot.look_at(CENTRE, HEIGHT)
    robot.wait_until(lambda: ui.session.preview.segmentation)
    robot.wait_for_outlines()
    film.caption = "Open a picture, and see a first guess"
    film.shoot(2)
    robot.start_annotating()
    robot.viewer.layers["annotation"].mode = "polygon"
    unpainted = cells_in_view(truth)

    film.caption = "1. To do better, outline a few cells"
    film.shoot(0.8)
    for _ in range(8):
        paint_cell(robot, truth, unpainted.pop())
        film.shoot(0.35)
    robot.click(ui.annotate.question.no)

    film.caption = "2. Press Train: the rest are outlined as it learns"
    robot.click(ui.training.train)
    film.shoot(1)
    robot.wait_until(lambda: ui.session.model.is_ready)
    for _ in range(4):
        film.shoot(0.8)
        robot.wait(2)

    film.caption = "3. Paint where it is wrong, while it keeps learning"
    for _ in range(4):
        unpainted.remove(worst := worst_cell(robot, truth, unpainted))
        paint_cell(robot, truth, worst)
        film.shoot(0.9)
        robot.wait(2.5)

    film.caption = "4. Accept the outlines that are right"
    robot.click(ui.annotate.accept)
    robot.drag((270, 130), (330, 200), (390, 290))
    film.shoot(2)

    film.caption = "5. Segment the whole image"
    robot.stop_training()
    robot.viewer.fit_to_view()
    robot.wait_for_outlines()
    robot.segment()
    robot.wait(1)  # for the earlier steps to fold up
    film.shoot(3)
    return film


def train_from_labels(robot: Robot) -> Image.Image:
    robot.train_until(lambda: robot.heard(Validated))
    robot.ui.context.outputs.set_visible("snapshot", False)
    robot.wait(12)
    return Image.fromarray(robot.screenshot())


def main() -> None:
    (assets := ROOT / "assets").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name, scratch_user(Path(name)):
        with Robot(*open_window(Path(name) / "simulated epithelium", sample="epithelium")) as robot:
            train_from_labels(robot).save(assets / "screenshot.png", optimize=True)
        with Robot(*open_window(Path(name) / "painted epithelium", sample="epithelium")) as robot:
            paint_and_learn(robot).save(assets / "paint-and-learn.gif")


if __name__ == "__main__":
    main()
