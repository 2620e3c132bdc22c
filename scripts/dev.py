"""Set up a checkout in `.venv`, and run the demo or the checks there. Needs only Python's standard library."""

import argparse
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
PYTHON = PROGRAMS / ("python.exe" if os.name == "nt" else "python")

# Installed first: left to the package's version range, pip may pick a CUDA build of several GB.
TORCH = "torch==2.13.0"
#: The Qt binding, by the name that both qtpy and the package's extras give it.
QT = "pyqt6" if os.environ.get("QT_API", "").lower() == "pyqt6" else "pyqt5"
DEBIAN_PACKAGES = """
    xvfb xauth libgl1 libglx-mesa0 libgl1-mesa-dri libegl1 libopengl0 libglib2.0-0 libdbus-1-3 libfontconfig1
    fonts-dejavu-core libx11-xcb1 libxkbcommon-x11-0 libxcb-icccm4 libxcb-image0 libxcb-keysyms1 libxcb-randr0
    libxcb-render-util0 libxcb-shape0 libxcb-xfixes0 libxcb-xinerama0 libxcb-cursor0
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("setup", help="only install")
    commands.add_parser("demo", help="train on a sample, in napari if there is a display", add_help=False)
    commands.add_parser("test", help="run ruff, mypy, import-linter and pytest, which gets any further arguments")
    options, rest = parser.parse_known_args()
    if options.command == "setup" and rest:
        parser.error(f"unrecognized arguments: {shlex.join(rest)}")
    if sys.version_info < (3, 11):  # noqa: UP036 - this script is how a newcomer finds out.
        sys.exit(f"napari-affseg needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    try:
        install_python_packages(precompile=options.command != "test")
    except subprocess.CalledProcessError as error:
        sys.exit(f"Setting up failed at: {shlex.join(map(str, error.cmd))}")
    if not has_display():
        install_window_libraries()
    # Both bindings may be installed, and qtpy and pytest-qt would then choose different ones.
    os.environ.update(QT_API=QT, PYTEST_QT_API=QT)
    if options.command == "demo":
        return run(PYTHON, ROOT / "scripts" / "demo.py", *rest, check=False)
    return run_checks(rest) if options.command == "test" else 0


def has_display() -> bool:
    return sys.platform in ("win32", "darwin") or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def install_python_packages(*, precompile: bool) -> None:
    """Does nothing if the last installation was made here, from this `pyproject.toml`.

    To `precompile` every module takes much of the time, and few of them are ever imported.
    """
    stamp = ENVIRONMENT / "installed.txt"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + f"{ROOT}{TORCH}{QT}".encode()).hexdigest()
    # An editable install finds the manifest through a link, which a clone on Windows may lack.
    is_editable = (ROOT / "src" / "affseg" / "plugin.yaml").is_symlink()
    if is_editable and PYTHON.exists() and stamp.is_file() and stamp.read_text() == wanted:
        return
    if not PYTHON.exists() or not succeeds(PYTHON, "-m", "pip", "--version"):
        print(f"Making {ENVIRONMENT}", flush=True)
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    compiling = "--compile" if precompile else "--no-compile"
    install = (PYTHON, "-m", "pip", "install", "--disable-pip-version-check", compiling)
    # A build of torch that the developer chose, for a graphics card say, is left alone.
    if not succeeds(PYTHON, "-m", "pip", "show", "torch"):
        run(*install, TORCH)
    run(*install, *(["--editable"] if is_editable else []), f".[{QT},dev]")
    stamp.write_text(wanted)


def install_window_libraries() -> None:
    """On Debian, install what a window needs without a screen; or say how, where that is not allowed."""
    if not (shutil.which("apt-get") and shutil.which("dpkg-query")) or not (missing := missing_debian_packages()):
        return
    commands = [["apt-get", "update"], ["apt-get", "install", "--yes", "--no-install-recommends", *missing]]
    as_root = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]
    if not as_root or (shutil.which("sudo") and succeeds(*as_root, "true")):
        statuses = [run(*as_root, "env", "DEBIAN_FRONTEND=noninteractive", *c, check=False) for c in commands]
        if statuses[-1] == 0:
            return
    print("The window tests need Xvfb and Qt's libraries. Install them with:")
    print("  " + " && ".join(f"sudo {shlex.join(command)}" for command in commands), flush=True)


def missing_debian_packages() -> list[str]:
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status} ${Package}\n"]
    listing = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    # Debian 13 added "t64" to the names of some libraries.
    installed = {line.split()[1].removesuffix("t64") for line in listing if line.startswith("installed ")}
    return [package for package in DEBIAN_PACKAGES.split() if package not in installed]


def run_checks(pytest_arguments: list[str]) -> int:
    """Every check runs, so that one pass shows all that is wrong."""
    # Otherwise every process that the tests start would compile torch again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # The tests' networks are too small to gain from threads, so the tests run side by side instead. Only on Linux does
    # each process get a screen of its own.
    if sys.platform == "linux":
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        pytest_arguments = ["--numprocesses=logical", "--maxprocesses=4", "--dist=worksteal", *pytest_arguments]
    checks = {
        "ruff check": [PYTHON, "-m", "ruff", "check"],
        "ruff format": [PYTHON, "-m", "ruff", "format", "--check"],
        "mypy": [PYTHON, "-m", "mypy"],
        "import-linter": [PROGRAMS / "lint-imports"],
        "pytest": [PYTHON, "-m", "pytest", *pytest_arguments],
    }
    failed = [name for name, command in checks.items() if run(*command, check=False)]
    print(f"Failed: {', '.join(failed)}" if failed else "All checks passed.")
    return 1 if failed else 0


def run(*command: str | Path, check: bool = True) -> int:
    print(f"$ {shlex.join(map(str, command))}", flush=True)
    return subprocess.run(command, cwd=ROOT, check=check).returncode


def succeeds(*command: str | Path) -> bool:
    return subprocess.run(command, capture_output=True).returncode == 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
