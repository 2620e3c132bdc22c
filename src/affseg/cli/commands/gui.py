"""`affseg gui`."""

import importlib.util
from argparse import Namespace

from affseg.cli.options import reading
from affseg.errors import InputError
from affseg.settings.choices import parse_choices
from affseg.store.opening import as_image, as_labels
from affseg.store.project import Project


def run(options: Namespace) -> None:
    if not importlib.util.find_spec("napari"):
        raise InputError('The window needs napari and Qt. Install them with: pip install "napari-affseg[pyqt6]"')
    from affseg.gui.launch import open_window, run_window

    raw = as_image(options.raw, reading(options)) if options.raw else None
    labels = as_labels(options.labels, like=raw) if options.labels else None
    if options.project:
        Project(options.project)  # Refused here, before a window opens, if it cannot be a project.
    open_window(options.project, raw, labels, options.sample, parse_choices(dict(options.set)), options.device)
    run_window()
