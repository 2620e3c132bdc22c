import importlib
import os
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return importlib.import_module


def test_without_a_display_the_demo_writes_and_names_a_picture(script, monkeypatch, tmp_path, capsys):
    demo = script("demo")
    monkeypatch.setattr(demo, "has_display", lambda: False)
    monkeypatch.setattr("sys.argv", ["demo", "--seconds=1", f"--out={tmp_path}"])
    demo.main()
    assert str(tmp_path / "epithelium.png") in capsys.readouterr().out
    with Image.open(tmp_path / "epithelium.png") as picture:
        assert np.asarray(picture).shape == (512, 3 * 512, 3)


def test_every_check_runs_though_one_fails(script, monkeypatch, capsys):
    dev, commands = script("dev"), []
    monkeypatch.setattr(dev, "run", lambda *command, check: commands.append(command) or "mypy" in command)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert dev.run_checks(["-x"]) == 1
    assert len(commands) == 5
    assert [command[-1] for command in commands if "pytest" in command] == ["-x"]
    assert "Failed: mypy\n" in capsys.readouterr().out


def test_a_user_who_may_not_install_libraries_is_told_the_command(script, monkeypatch, capsys):
    dev = script("dev")
    monkeypatch.setattr(dev.shutil, "which", lambda name: name != "sudo")
    monkeypatch.setattr(os, "geteuid", lambda: 1000, raising=False)
    monkeypatch.setattr(dev, "missing_debian_packages", lambda: ["xvfb"])
    monkeypatch.setattr(dev, "run", lambda *command, **_: pytest.fail(f"ran {command}"))
    dev.install_window_libraries()
    assert "sudo apt-get install --yes --no-install-recommends xvfb" in capsys.readouterr().out


@pytest.mark.parametrize("platform", ["linux", "win32", "darwin"])
def test_every_requirement_has_one_recorded_version_which_it_allows(script, platform):
    def on_platform(lines):
        parsed = [Requirement(line) for line in lines if not line.startswith("#")]
        return [each for each in parsed if not each.marker or each.marker.evaluate({"sys_platform": platform})]

    dev = script("dev")
    recorded = on_platform(dev.CONSTRAINTS.read_text(encoding="utf-8").splitlines())
    for wanted in on_platform(dev.requirements()):
        versions = [next(iter(pin.specifier)).version for pin in recorded if pin.name == canonicalize_name(wanted.name)]
        assert len(versions) == 1, f"{wanted} is not recorded. Run: python scripts/dev.py record"
        assert versions[0] in wanted.specifier, f"{wanted} rules out {versions[0]}. Run: python scripts/dev.py record"
