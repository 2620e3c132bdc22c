"""Showing the live preview: outlines and affinities over what the user is looking at."""

import colorsys
import contextlib
import warnings
from typing import Any, cast

from napari.utils.colormaps import CyclicLabelColormap

from affseg.geometry import Box
from affseg.gui.context import Context
from affseg.gui.controls.widgets import ComboBox, Label
from affseg.gui.viewer.arrays import as_colours
from affseg.gui.viewer.guides import Guides
from affseg.gui.viewer.outputs import OBJECTS, set_visible
from affseg.inference.result import Segmentation
from affseg.session.preview import Previewed
from affseg.store.image import Image
from affseg.training.events import LabelsRead

OUTLINES, AFFINITIES = "live outlines", "live affinities"
#: The name of the outlines' layer while the project has no model.
FIRST_GUESS = "first guess"
# napari's own colours for labels include some that are too dark to be seen as a thin line.
_BRIGHT = [(*colorsys.hsv_to_rgb(0.382 * n % 1, 0.75, 1), 1) for n in range(21)]
_OUTLINE_STYLE = {"colormap": CyclicLabelColormap(colors=[(0, 0, 0, 0), *_BRIGHT])}
_AFFINITY_STYLE = {"rgb": True, "contrast_limits": (0, 255), "opacity": 0.6, "visible": False}
#: In the metadata of outlines that are making way for the review: whether they are to be seen afterwards.
_VISIBLE_AFTER_REVIEW = "affseg.visible_afterwards"
_IN_THE_BOX = "Outlined only in the white box. Zoom in, or move."
_HIDDEN = "The live outlines are hidden for the review."


def set_visible_after_review(layer: Any, visible: bool) -> None:
    """Show or hide `layer`. For live outlines that the review has hidden, this takes effect afterwards."""
    if _VISIBLE_AFTER_REVIEW in layer.metadata:
        layer.metadata[_VISIBLE_AFTER_REVIEW] = visible
    set_visible(layer, visible and _VISIBLE_AFTER_REVIEW not in layer.metadata)


class LiveView:
    def __init__(self, context: Context, guides: Guides) -> None:
        self._context, self._guides = context, guides
        self.mode = ComboBox(
            "What is drawn over your view, and redrawn as you move and as the network learns. "
            "The outlines are hidden over corrected objects, unless training is running.",
            {"live outlines": (OUTLINES,), "live outlines and affinities": (OUTLINES, AFFINITIES), "no live view": ()},
        )
        self.note = Label()
        #: The part of the view that is outlined, with its sample; none if all of it is.
        self._previewed_boxes: list[tuple[int, Box]] = []
        #: The review's active doubt or tool, and the one that was active when Train was pressed.
        self._active_tool: object = None
        self._tool_at_train_start: object = None
        self._is_corrected = False
        self.mode.currentIndexChanged.connect(self._mode_changed)
        context.session.preview.job.on(Previewed, self._show_preview)
        context.session.training.job.on(LabelsRead, self._note_held_back)
        context.session.preview.cleared.connect(self.forget)
        context.session.first_guess.job.started.connect(lambda: context.soon(self._reserve_first_guess))
        context.visibility.image_switched.connect(self._show_held_back)
        context.visibility.image_switched.connect(lambda: self._draw_bounds([]))
        #: The layer of outlines that has been given its style.
        self._styled: object = None
        self._held_back: list[tuple[Image, int, Box]] = []
        context.listen(context.viewer.dims.events.ndisplay, self._style_outlines)
        _mute_contour_warning(context)

    def prepare(self) -> None:
        """Make the layers before training starts, so that none is added in the middle of a stroke."""
        if (reference := self._context.reference) and self.mode.value:
            self._context.outputs.reserve(AFFINITIES, "image", reference, **_AFFINITY_STYLE)
            self._context.outputs.reserve(OUTLINES, "labels", reference, **_OUTLINE_STYLE)
            self._context.outputs.get(AFFINITIES).events.visible.connect(self._redraw)
            self._guides.draw(reserve=True)
            self._style_if_new()

    def hide_for_review(self, *, active_tool: object, has_corrections: bool) -> None:
        """Hide the outlines, which ignore corrections, for the review. `active_tool` is its active doubt or tool."""
        if active_tool is not self._tool_at_train_start or not self._context.session.training.is_running:
            self._tool_at_train_start = None
        self._active_tool, self._is_corrected = active_tool, has_corrections
        self._show_or_hide()

    def show_for_training(self) -> None:
        """Training has started. Show the outlines, until the review takes up another doubt or tool."""
        self._tool_at_train_start = self._active_tool
        self._show_or_hide()
        layer = self._context.outputs.get(OUTLINES)
        if layer is not None and not self._context.visibility.is_elsewhere(layer):
            set_visible(layer, OUTLINES in self.mode.value)

    def forget(self) -> None:
        self._context.outputs.remove(OUTLINES, AFFINITIES)
        self._held_back = []
        self._guides.set("held back", [])
        self._draw_bounds([])

    def _reserve_first_guess(self) -> None:
        """Make the layer while torch loads, so that it is not added in the middle of a stroke."""
        outputs, reference = self._context.outputs, self._context.reference
        if reference and self.mode.value and not outputs.is_dismissed(OUTLINES):
            outputs.reserve(OUTLINES, "labels", reference, **_OUTLINE_STYLE)
            self._style_if_new()
            self._name_outlines(is_guess=True)

    def _name_outlines(self, *, is_guess: bool) -> None:
        layer = self._context.outputs.get(OUTLINES)
        former, name = (OUTLINES, FIRST_GUESS) if is_guess else (FIRST_GUESS, OUTLINES)
        if layer.name == former:
            layer.name = name

    def _show_or_hide(self) -> None:
        """Hide or restore the outlines, only on a change of state, so that the user can overrule it."""
        context, layer = self._context, self._context.outputs.get(OUTLINES)
        if layer is None or context.visibility.is_elsewhere(layer):
            return
        is_at_work = bool(self._active_tool) and self._active_tool is not self._tool_at_train_start
        is_in_the_way = is_at_work or (self._is_corrected and not context.session.training.is_running)
        if is_in_the_way == (_VISIBLE_AFTER_REVIEW in layer.metadata):
            return
        if is_in_the_way:
            layer.metadata[_VISIBLE_AFTER_REVIEW] = layer.visible
            set_visible(layer, False)
        else:
            was_visible = layer.metadata.pop(_VISIBLE_AFTER_REVIEW)
            set_visible(layer, (was_visible or layer.visible) and OUTLINES in self.mode.value)
        self._draw_bounds(self._previewed_boxes)

    def _draw_bounds(self, boxes: list[tuple[int, Box]]) -> None:
        self._previewed_boxes, layer = boxes, self._context.outputs.get(OUTLINES)
        is_hidden = layer is not None and _VISIBLE_AFTER_REVIEW in layer.metadata and not layer.visible
        self._guides.set("preview", [] if is_hidden else boxes)
        if not is_hidden:
            is_boxed = any(box.shape[:-2] in ((), (1,)) for _, box in boxes)
            self.note.set_text(_IN_THE_BOX if is_boxed else "")
        elif self.note.text():
            # The line stays, or the review's buttons would move from under the mouse.
            self.note.set_text(_HIDDEN)

    def _mode_changed(self) -> None:
        self._context.wants_preview = bool(self.mode.value)
        self.prepare()
        for role in (OUTLINES, AFFINITIES):
            self._context.outputs.set_visible(role, role in self.mode.value)
        if (layer := self._context.outputs.get(OUTLINES)) is not None and _VISIBLE_AFTER_REVIEW in layer.metadata:
            layer.metadata[_VISIBLE_AFTER_REVIEW] = layer.visible
        self._draw_bounds([])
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
        if self.mode.value and (shown := self._context.session.preview.segmentation):
            self._draw(shown)

    def _show_preview(self, event: Previewed) -> None:
        is_dismissed = self._context.outputs.is_dismissed(OUTLINES)
        if is_dismissed and not self._context.session.model.is_ready:
            # Whoever deletes a poor guess still wants to see what training finds.
            self._context.session.first_guess.set_method(None)
        elif is_dismissed:
            self.mode.value = ()
        elif self._context.wants_preview:
            self._draw(event.segmentation)

    def _note_held_back(self, event: LabelsRead) -> None:
        raws = self._context.session.training.raws
        self._held_back = [(raws[n], sample, box) for n, sample, box in event.held_back if n < len(raws)]
        self._show_held_back()

    def _show_held_back(self) -> None:
        if reference := self._context.reference:
            own = [(sample, box) for image, sample, box in self._held_back if reference.shows(image)]
            self._guides.set("held back", own)

    def _draw(self, shown: Segmentation) -> None:
        context, reference, view = self._context, self._context.reference, self._context.view
        if not (reference and shown.outputs and reference.shows(shown.image)):
            return
        space, transforms = reference.image.space, reference.transforms(shown.box.start, shown.sample)
        # Even a hidden layer takes long enough to fill that a stroke would stutter.
        affinities = context.outputs.get(AFFINITIES)
        if affinities is not None and (affinities.visible or affinities in context.visibility.waiting):
            colours = reference.arranged(as_colours(shown.outputs.array, 0, shown.settings.ndim), space + "r")
            layer = context.outputs.show(AFFINITIES, "image", colours, transforms, **_AFFINITY_STYLE)
            layer.metadata["offsets"] = shown.outputs.attributes["offsets"][: shown.settings.ndim]
        objects = reference.arranged(shown.lut[shown.fragments.array], space)
        context.outputs.show(OUTLINES, "labels", objects, transforms, **_OUTLINE_STYLE).editable = False
        self._style_if_new()
        self._name_outlines(is_guess=context.session.first_guess.guess is not None)
        is_partial = view is not None and shown.box.size < view.box.size
        self._show_or_hide()
        self._draw_bounds([(shown.sample or 0, shown.box)] if is_partial else [])


def _mute_contour_warning(context: Context) -> None:
    """On a switch to 3D, napari warns of each layer with contours before a plugin can hear of it and turn them off."""
    warnings.filterwarnings("ignore", "Contours are not displayed during 3D", module="napari")
    ours = warnings.filters[0]

    def unmute() -> None:
        with contextlib.suppress(ValueError):
            cast(list, warnings.filters).remove(ours)

    context.on_close(unmute)
