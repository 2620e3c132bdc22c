"""Showing the live preview: outlines and affinities over what the user is looking at."""

from __future__ import annotations

import colorsys
import contextlib
import warnings
from typing import TYPE_CHECKING, cast

from napari.utils.colormaps import CyclicLabelColormap

from affseg.geometry import Box
from affseg.gui.context import Context
from affseg.gui.controls.widgets import Choice
from affseg.gui.viewer.arrays import as_colours
from affseg.gui.viewer.guides import Guides
from affseg.gui.viewer.outputs import OBJECTS
from affseg.store.image import Image
from affseg.training.events import LabelsRead
from affseg.workbench.events import Previewed

if TYPE_CHECKING:
    from affseg.inference.result import Segmentation

OUTLINES, AFFINITIES = "live outlines", "live affinities"
# napari's own colours for labels include some that are too dark to be seen as a thin line.
_BRIGHT = [(*colorsys.hsv_to_rgb(0.382 * n % 1, 0.75, 1), 1) for n in range(21)]
_OUTLINE_STYLE = {"colormap": CyclicLabelColormap(colors=[(0, 0, 0, 0), *_BRIGHT])}
_AFFINITY_STYLE = {"rgb": True, "contrast_limits": (0, 255), "opacity": 0.6, "visible": False}


class LiveView:
    def __init__(self, context: Context, guides: Guides) -> None:
        self._context, self._guides = context, guides
        self.mode = Choice(
            "What is drawn over your view, and redrawn as you move and as the network learns.",
            {"live outlines": (OUTLINES,), "live outlines and affinities": (OUTLINES, AFFINITIES), "no live view": ()},
        )
        self.mode.currentIndexChanged.connect(self._mode_changed)
        context.happened.connect(self._follow)
        context.stage.turned.connect(self._show_held_back)
        #: The layer of outlines that has been given its style.
        self._styled: object = None
        self._held_back: list[tuple[Image, int, Box]] = []
        context.listen(context.viewer.dims.events.ndisplay, self._style_outlines)
        _mute_contour_warning(context)

    def prepare(self) -> None:
        """Make the layers before training starts, so that none is added in the middle of a stroke."""
        if (anchor := self._context.anchor) and self.mode.value:
            self._context.outputs.reserve(AFFINITIES, "image", anchor, **_AFFINITY_STYLE)
            self._context.outputs.reserve(OUTLINES, "labels", anchor, **_OUTLINE_STYLE)
            self._context.outputs.get(AFFINITIES).events.visible.connect(self._redraw)
            self._guides.draw(reserve=True)
            self._style_if_new()

    def forget(self) -> None:
        self._context.outputs.remove(OUTLINES, AFFINITIES)
        self._held_back = []
        for kind in ("held back", "preview"):
            self._guides.set(kind, [])

    def _mode_changed(self) -> None:
        self._context.wants_preview = bool(self.mode.value)
        self.prepare()
        for role in (OUTLINES, AFFINITIES):
            self._context.outputs.set_visible(role, role in self.mode.value)
        self._guides.set("preview", [])
        self._redraw()

    def _style_if_new(self) -> None:
        if (layer := self._context.outputs.get(OUTLINES)) is not self._styled:
            self._styled = layer
            self._style_outlines()
            self._context.outputs.put_below(OBJECTS, AFFINITIES, OUTLINES)

    def _style_outlines(self) -> None:
        """napari has no contours in 3D, so there the objects are filled, and faint."""
        if (layer := self._context.outputs.get(OUTLINES)) is not None:
            is_flat = min(self._context.viewer.dims.ndisplay, layer.ndim) == 2
            layer.contour, layer.opacity = (1, 0.9) if is_flat else (0, 0.4)

    def _redraw(self) -> None:
        if self.mode.value and (shown := self._context.bench.previewed):
            self._draw(shown)

    def _follow(self, kind: str, event: object) -> None:
        context = self._context
        if isinstance(event, Previewed) and context.outputs.is_dismissed(OUTLINES):
            self.mode.value = ()
        elif isinstance(event, Previewed) and context.wants_preview:
            self._draw(event.segmentation)
        elif isinstance(event, LabelsRead):
            raws = context.bench.training_raws
            self._held_back = [(raws[n], sample, box) for n, sample, box in event.held_back if n < len(raws)]
            self._show_held_back()

    def _show_held_back(self) -> None:
        if anchor := self._context.anchor:
            own = [(sample, box) for image, sample, box in self._held_back if anchor.shows(image)]
            self._guides.set("held back", own)

    def _draw(self, shown: Segmentation) -> None:
        context, anchor, view = self._context, self._context.anchor, self._context.view
        if not (anchor and shown.outputs and anchor.shows(shown.image)):
            return
        space, transforms = anchor.image.space, anchor.transforms(shown.box.start, shown.sample)
        # Even a hidden layer takes long enough to fill that a stroke would stutter.
        affinities = context.outputs.get(AFFINITIES)
        if affinities is not None and (affinities.visible or affinities in context.stage.waiting):
            colours = anchor.arranged(as_colours(shown.outputs.array, 0, shown.settings.ndim), space + "r")
            layer = context.outputs.show(AFFINITIES, "image", colours, transforms, **_AFFINITY_STYLE)
            layer.metadata["offsets"] = shown.outputs.attributes["offsets"][: shown.settings.ndim]
        objects = anchor.arranged(shown.table[shown.fragments.array], space)
        context.outputs.show(OUTLINES, "labels", objects, transforms, **_OUTLINE_STYLE).editable = False
        self._style_if_new()
        is_partial = view is not None and shown.box.size < view.box.size
        self._guides.set("preview", [(shown.sample or 0, shown.box)] if is_partial else [])


def _mute_contour_warning(context: Context) -> None:
    """On a switch to 3D, napari warns of each layer with contours before a plugin can hear of it and turn them off."""
    warnings.filterwarnings("ignore", "Contours are not displayed during 3D", module="napari")
    ours = warnings.filters[0]

    def unmute() -> None:
        with contextlib.suppress(ValueError):
            cast(list, warnings.filters).remove(ours)

    context.on_close(unmute)
