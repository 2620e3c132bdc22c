"""The README's commands, as a user starts them. A crash in Qt shows only here, where no test's own Qt is in the way."""

import importlib
import importlib.util
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import qtpy
from faults.user import IS_LONG
from outside.desktop import running

from affseg import simulation

SCRIPTS = Path(__file__).parents[2] / "scripts"
MOST_FOUND = r"[2-9]\d of \d+ found.*"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="xdotool needs X11.")


def exit_napari(desktop):
    # Not by File > Exit: napari 0.9.2 frees that menu during the click, and may crash for it without any plugin.
    desktop.xdotool("key", "ctrl+q")
    desktop.click("button", "Close")
    assert desktop.exit_status() == 0, desktop.output
    assert "Traceback" not in desktop.output


@pytest.mark.parametrize("binding", ["PyQt5", "PyQt6"])
def test_napari_opens_the_panel_and_a_sample_and_trains_and_segments(binding, tmp_path):
    if not importlib.util.find_spec(binding):
        pytest.skip(f"{binding} is not installed.")
    if binding == qtpy.API_NAME and not IS_LONG:
        pytest.skip("The demo's test, and all the others, use this binding. AFFSEG_LONG_TRIALS=1 runs this too.")
    with running([shutil.which("napari", path=Path(sys.executable).parent)], binding.lower(), tmp_path) as desktop:
        desktop.fill_screen()
        desktop.choose("Plugins", "Train and segment.*")
        desktop.find("button", "Project")
        desktop.choose("File", "Open Sample", "AffSeg", "Epithelium.*")
        desktop.click("button", "Train")
        desktop.find("label", MOST_FOUND)
        desktop.click("button", "Stop")
        desktop.find("label", "Stopped.*")
        desktop.click("tab", "Results")
        desktop.click("button", "This picture")
        count = int(desktop.find("label", r"\d+ objects")["text"].split()[0])
        assert count == pytest.approx(len(np.unique(simulation.epithelium().labels)), rel=0.3)
        exit_napari(desktop)


def test_the_demo_trains_in_a_window_and_can_be_left_while_it_does(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    dev = importlib.import_module("dev")
    # Where `dev.py` would first install things, the test starts at its next step.
    script = [SCRIPTS / "dev.py", "demo"] if dev.is_installed() else [SCRIPTS / "demo.py"]
    with running([sys.executable, *script], qtpy.API, tmp_path) as desktop:
        desktop.fill_screen()
        desktop.find("label", r"Training: step \d+.*")
        desktop.click("button", "Pause")
        desktop.click("button", "Resume")
        desktop.find("button", "Pause")
        exit_napari(desktop)
