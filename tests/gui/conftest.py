import shutil
import threading

import pytest
from robot import Robot, scratch_user

from affseg.gui.launch import open_window

from helpers import TINY


@pytest.fixture
def open_robot(qtbot, data_directory, monkeypatch):
    """Opens real windows. Through `qtbot`, an exception in a slot fails the test; so does a thread that is left."""
    robots = []

    def start(project=None, *, choices=TINY, device="cpu", first_guess=None, learns=False, **shown):
        monkeypatch.setattr("affseg.gui.project_panel.DEFAULT_FIRST_GUESS", first_guess)
        robots.append(Robot(*open_window(project, choices=choices, device=device, **shown), size=(1100, 768)))
        robots[-1].ui.teach.tools.learns.setChecked(learns)
        return robots[-1]

    with scratch_user(data_directory):
        yield start
        for robot in robots:
            robot.close()
    assert [thread.name for thread in threading.enumerate() if thread.name.startswith("affseg")] == []


@pytest.fixture
def project(trained, tmp_path):
    """A copy of the project that has learned `cells()`."""
    return shutil.copytree(trained, tmp_path / "project")
