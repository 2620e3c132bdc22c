"""Makes assets/inspector.png from the real window, which trains on the simulated epithelium.

    python scripts/make_inspector_picture.py

Without a screen, start it through `xvfb-run -a -s "-screen 0 1400x900x24"`.
"""

import sys
import tempfile
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from robot import Robot, scratch_user  # noqa: E402

from affseg.gui.launch import open_window  # noqa: E402
from affseg.training.events import Budget  # noqa: E402

CHOICES = {"snapshots.interval": 4, "validation.interval": 30}
STEPS = 120


def inspect_a_long_offset(robot: Robot) -> Image.Image:
    page, session = robot.ui.train, robot.ui.session
    robot.viewer.layers["epithelium labels"].visible = False
    session.settings.set_budget(Budget(steps=STEPS))
    robot.train_until(lambda: not session.training.is_running)
    robot.click(page.inspect)
    inspector = page.inspector
    robot.wait_until(lambda: inspector.shown)
    offsets = inspector.shown.offsets
    # The first entry shows the nearest affinities together.
    inspector.channel.setCurrentIndex(len(offsets))
    robot.pick(inspector.places, "Held back 1")
    robot.wait_until(lambda: inspector.shown.place.kind == "held back")
    robot.look_at((256, 256), 200)
    robot.wait_for_outlines()
    robot.wait(0.3)
    left = robot.canvas.mapTo(robot.window, robot.canvas.rect().topLeft()).x()
    return Image.fromarray(robot.screenshot()[26:-28, left:])


def main() -> None:
    with tempfile.TemporaryDirectory() as name, scratch_user(Path(name)):
        window = open_window(Path(name) / "simulated epithelium", sample="epithelium", choices=CHOICES, device="cpu")
        with Robot(*window, size=(1366, 860)) as robot:
            inspect_a_long_offset(robot).save(ROOT / "assets" / "inspector.png", optimize=True)


if __name__ == "__main__":
    main()
