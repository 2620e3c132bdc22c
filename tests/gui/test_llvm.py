"""With stand-ins for Mesa and triton, which a CPU build lacks. `scripts/versions.py` meets the real ones."""

import shutil
import subprocess
import sys

import pytest

LIBRARY = "int LLVMContextCreate() { return NUMBER; } int whose_llvm() { return LLVMContextCreate(); }"
PROGRAM = """
import ctypes
from affseg.gui.viewer.crash_guards import isolate_triton

ctypes.CDLL("./mesa.so", ctypes.RTLD_GLOBAL)
isolate_triton()
print(ctypes.CDLL("./triton/_C/libtriton.so").whose_llvm())
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="It needs Linux and gcc.")
def test_triton_uses_its_own_llvm_after_an_opengl_driver_has_loaded_another(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "triton" / "_C").mkdir(parents=True)
    (tmp_path / "triton" / "__init__.py").touch()
    for number, file in ((1, "mesa.so"), (2, "triton/_C/libtriton.so")):
        command = ["gcc", "-shared", "-fPIC", f"-DNUMBER={number}", "-o", file, "-xc", "-"]
        subprocess.run(command, input=LIBRARY, text=True, check=True)
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "2\n"
