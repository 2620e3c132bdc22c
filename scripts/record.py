"""Write constraints.txt, the versions that `dev.py` installs on every system. Further arguments go to uv.

Recorded versions stay as they are, unless `pyproject.toml` rules them out or `--upgrade` is given.
"""

import re
import subprocess
import sys

from dev import BINDINGS, CONSTRAINTS, ROOT

HEADER = "# The versions that scripts/dev.py installs. Written by `python scripts/dev.py record`.\n"
#: These stay even with `--upgrade`. On Windows, PyQt5 has no later Qt, and needs a later torch.
FIXED = """
torch==2.13.0; sys_platform != 'win32'
torch==2.15.0; sys_platform == 'win32'
pyqt5-qt5==5.15.19; sys_platform != 'win32'
pyqt5-qt5==5.15.2; sys_platform == 'win32'
"""
#: Each build of torch pins its own versions of these.
CUDA_LIBRARIES = re.compile(r"nvidia-|cuda-|triton==")


def main() -> None:
    extras = [f"--extra={extra}" for extra in (*BINDINGS, "formats", "dev")]
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", *extras, "--constraints=-"]
    command += ["--universal", "--python-version=3.11", "--no-header", "--no-annotate", "--quiet"]
    command += [f"--output-file={CONSTRAINTS}", *sys.argv[1:]]
    subprocess.run(command, input=FIXED, text=True, cwd=ROOT, check=True)
    lines = CONSTRAINTS.read_text(encoding="utf-8").splitlines(keepends=True)
    pins = "".join(line for line in lines if not CUDA_LIBRARIES.match(line))
    CONSTRAINTS.write_text(HEADER + pins, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
