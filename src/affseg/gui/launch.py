"""Opening napari with the panel."""

from pathlib import Path
from typing import Any

import napari
from napari.layers import Layer

from affseg.errors import InputError
from affseg.gui.panel import Panel, napari_problem
from affseg.gui.samples import sample_layers
from affseg.gui.viewer.layers import layers_of
from affseg.pipelines.image_names import name_of
from affseg.settings.choices import Choices
from affseg.store.image import Image, Labels


def open_window(
    project: Path | None = None,
    raw: Image | None = None,
    labels: Labels | None = None,
    sample: str | None = None,
    choices: Choices | None = None,
    device: str | None = None,
) -> tuple[Any, Panel]:
    """Open a viewer with the panel, and show the project, images or sample in it."""
    if problem := napari_problem():
        raise InputError(problem)
    viewer = napari.Viewer(title="napari-affseg")
    panel = add_panel(viewer)
    if project:
        panel.open_project(project)
    panel.ui.configure(choices or {}, device)
    layers = sample_layers(sample) if sample else []
    for role, raster in (("raw", raw), ("labels", labels)):
        layers += layers_of(raster, name_of(panel.ui.session.project, raster) or role) if raster else []
    for data in layers:
        viewer.add_layer(Layer.create(*data))
    panel.ui.layers.settle()
    return viewer, panel


def add_panel(viewer: Any) -> Panel:
    """Dock the panel, as napari's Plugins menu does."""
    return viewer.window.add_plugin_dock_widget("napari-affseg", "Train and segment")[1]


def run_window() -> None:
    napari.run()
