"""Set up a checkout in `.venv`, and run the demo or the checks there. Needs only Python's standard library."""

import argparse
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
PYTHON = PROGRAMS / ("python.exe" if os.name == "nt" else "python")

PIP_INSTALL = (PYTHON, "-m", "pip", "install", "--disable-pip-version-check")
CONSTRAINTS = ROOT / "constraints.txt"
STAMP = ENVIRONMENT / "installed.txt"
#: Qt's bindings, by the names that both qtpy and the package's extras give them. The first is the default.
BINDINGS = ("pyqt5", "pyqt6") if sys.platform == "linux" else ("pyqt6", "pyqt5")
QT = next((name for name in BINDINGS if name == os.environ.get("QT_API", "").lower()), BINDINGS[0])
DEBIAN_PACKAGES = """
    xvfb xauth xdotool libgl1 libglx-mesa0 libgl1-mesa-dri libegl1 libopengl0 libglib2.0-0 libdbus-1-3 libfontconfig1
    fonts-dejavu-core libx11-xcb1 libxkbcommon-x11-0 libxcb-icccm4 libxcb-image0 libxcb-keysyms1 libxcb-randr0
    libxcb-render-util0 libxcb-shape0 libxcb-xfixes0 libxcb-xinerama0 libxcb-cursor0
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("setup", help="only install")
    commands.add_parser("demo", help="train on a sample, in napari if there is a display", add_help=False)
    commands.add_parser("test", help="run ruff, mypy, import-linter and pytest, which gets any further arguments")
    commands.add_parser("versions", help="check the wheel with the newest and the lowest dependencies", add_help=False)
    commands.add_parser("record", help="write constraints.txt; --upgrade moves to the newest versions", add_help=False)
    options, rest = parser.parse_known_args()
    if options.command == "setup" and rest:
        parser.error(f"unrecognized arguments: {shlex.join(rest)}")
    if sys.version_info < (3, 11):  # noqa: UP036 - this script is how a newcomer finds out.
        sys.exit(f"napari-affseg needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    if (sys.platform, platform.machine()) == ("darwin", "x86_64"):
        sys.exit("torch no longer supports Intel Macs. On Apple Silicon, use a Python that is built for arm64.")
    try:
        if options.command == "record":
            return record_versions(rest)
        with ThreadPoolExecutor(1) as pool:
            packages = pool.submit(install_python_packages, precompile=options.command in ("setup", "demo"))
            if not has_display() or options.command in ("test", "versions"):
                install_window_libraries()
            packages.result()
    except subprocess.CalledProcessError as error:
        sys.exit(f"Setting up failed at: {shlex.join(map(str, error.cmd))}")
    # Both bindings are installed, and qtpy and pytest-qt would then choose different ones.
    os.environ.update(QT_API=QT, PYTEST_QT_API=QT)
    if options.command in ("demo", "versions"):
        return run(PYTHON, ROOT / "scripts" / f"{options.command}.py", *rest, check=False)
    return run_checks(rest) if options.command == "test" else 0


def has_display() -> bool:
    return sys.platform in ("win32", "darwin") or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def install_python_packages(*, precompile: bool) -> None:
    """Install the recorded versions. A build of torch that is there, for a graphics card say, stays if it has that one.

    To `precompile` every module takes much of the time, and few of them are ever imported.
    """
    if is_installed():
        return
    make_environment()
    install = (*PIP_INSTALL, "--compile" if precompile else "--no-compile")
    run(*install, "--constraint", CONSTRAINTS, *requirements())
    # An isolated build would fetch the newest hatchling, whatever is recorded.
    run(*install, "--no-deps", "--no-build-isolation", *(["--editable"] if is_editable() else []), ".")
    STAMP.write_text(fingerprint())


def record_versions(arguments: list[str]) -> int:
    """Installs only uv, since the rest may not fit the recorded versions until this has run."""
    make_environment()
    run(*PIP_INSTALL, "--constraint", CONSTRAINTS, "uv")
    return run(PYTHON, ROOT / "scripts" / "record.py", *arguments, check=False)


def make_environment() -> None:
    if not PYTHON.exists() or not succeeds(PYTHON, "-m", "pip", "--version"):
        print(f"Making {ENVIRONMENT}", flush=True)
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")


def requirements() -> list[str]:
    import tomllib  # Not at the top, so that an older Python gets as far as being told.

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    return [*project["dependencies"], *(line for extra in (*BINDINGS, "formats", "dev") for line in extras[extra])]


def is_editable() -> bool:
    """An editable install finds the manifest through a link, which a clone on Windows may lack."""
    return (ROOT / "src" / "affseg" / "plugin.yaml").is_symlink()


def is_installed() -> bool:
    return is_editable() and PYTHON.exists() and STAMP.is_file() and STAMP.read_text() == fingerprint()


def fingerprint() -> str:
    files = (ROOT / "pyproject.toml", CONSTRAINTS)
    return hashlib.sha256(b"".join(file.read_bytes() for file in files) + os.fsencode(ROOT)).hexdigest()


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
    print("The window tests need Xvfb, xdotool and Qt's libraries. Install them with:")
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
        "pytest": [PYTHON, "-m", "pytest", *pytest_arguments],
        "ruff check": [PYTHON, "-m", "ruff", "check"],
        "ruff format": [PYTHON, "-m", "ruff", "format", "--check"],
        "mypy": [PYTHON, "-m", "mypy"],
        "import-linter": [PROGRAMS / "lint-imports"],
    }
    # The tests spend much of their time waiting for windows, which leaves room for the other checks.
    with ThreadPoolExecutor(2) as pool:
        statuses = {name: pool.submit(run, *command, check=False) for name, command in checks.items()}
    failed = [name for name, status in statuses.items() if status.result()]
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
