"""Build the wheel, and run the main job from it in fresh environments: with the newest dependencies, and the lowest.

It needs the network and, where torch comes with CUDA, about 12 GB. UV_TORCH_BACKEND=cpu makes that much less.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from dev import PYTHON, ROOT, run

UV = (sys.executable, "-m", "uv")
EXTRAS = ("bioimageio", "cluster", "formats", "pretrained")
#: For each environment, uv's name for its versions, and its bindings. PyQt5 would hold the newest napari back.
ENVIRONMENTS = {"newest": ("highest", ("pyqt6",)), "lowest": ("lowest-direct", ("pyqt6", "pyqt5"))}
TEST_TOOLS = ("hypothesis", "pytest", "pytest-qt", "pytest-timeout", "pytest-xvfb; sys_platform == 'linux'")
MAIN_JOB = (
    "tests/release/test_main_job.py",
    "tests/release/test_stored_formats.py",
    "tests/outside",
    "tests/exchange/test_import.py",
    # bioimageio.core would hold other versions back, and the demo belongs to the checkout.
    "-k=not bioimageio_core and not demo",
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Further arguments go to pytest, as other tests.")
    parser.add_argument("--only", choices=ENVIRONMENTS, help="check one of the two")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="make the environments here, and leave them")
    options, tests = parser.parse_known_args()
    os.environ.pop("PYTHONPATH", None)
    os.environ.update(QT_API="pyqt6", PYTEST_QT_API="pyqt6")
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        run(*UV, "build", "--wheel", "--out-dir", scratch)
        (wheel,) = Path(scratch).glob("*.whl")
        for name in [options.only] if options.only else ENVIRONMENTS:
            try:
                python = install(wheel, (options.keep or Path(scratch)).resolve() / name, *ENVIRONMENTS[name])
                run(python, "-m", "pytest", *(tests or MAIN_JOB))
            except subprocess.CalledProcessError:
                failed.append(name)
    print(f"Failed: {', '.join(failed)}" if failed else "All environments passed.")
    return 1 if failed else 0


def install(wheel: Path, folder: Path, resolution: str, bindings: tuple[str, ...]) -> Path:
    """Make an environment with the wheel in it, and return its Python."""
    run(*UV, "venv", "--clear", "--python", sys.executable, folder)
    python = folder / PYTHON.parent.name / PYTHON.name
    pip_install = (*UV, "pip", "install", "--python", python)
    extras = [f"--extra={extra}" for extra in (*bindings, *EXTRAS)]
    # uv takes the requirements of a wheel for indirect ones, so they are read from the project.
    run(*pip_install, f"--resolution={resolution}", "--requirements", ROOT / "pyproject.toml", *extras)
    run(*pip_install, wheel, *TEST_TOOLS)
    return python


if __name__ == "__main__":
    sys.exit(main())
