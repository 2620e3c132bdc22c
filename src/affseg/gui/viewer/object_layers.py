"""The two layers of objects: outlines of all that are on screen, and the user's own labels, filled."""

import colorsys
import contextlib
import math
import warnings
from typing import Any, cast

import numpy as np
from napari.utils.colormaps import CyclicLabelColormap, DirectLabelColormap
from qtpy.QtCore import QObject, QTimer

from affseg.annotation.painting import Known, Painting
from affseg.blockwise.events import BlockDone, PartialResult
from affseg.geometry import Box
from affseg.gui.context import Context
from affseg.gui.viewer.arrays import Deferred, Rearranged
from affseg.gui.viewer.guides import WHITE, YELLOW, Guides, box_figure
from affseg.gui.viewer.outputs import GUIDES, LABELS, OBJECTS
from affseg.gui.viewer.reference_layer import ReferenceLayer
from affseg.session.gestures import Step
from affseg.session.objects import Showing
from affseg.store.image import Image, StoredArray
from affseg.store.lazy import LazyArray
from affseg.training.events import LabelsRead

# From orange to cyan. napari's own colours include some that cannot be seen as a thin line, on black or on H&E.
_BRIGHT = [(*colorsys.hsv_to_rgb(0.06 + 0.48 * (0.382 * n % 1), 0.85, 1), 1) for n in range(21)]
_OUTLINE_COLOURS = CyclicLabelColormap(colors=[(0, 0, 0, 0), *_BRIGHT])
#: Background is blue, and the user's objects are yellow to green, which shows on H&E as on a dark field.
_BACKGROUND_COLOUR = (0.29, 0.55, 1.0, 0.7)
_OWN_COLOURS = [(*colorsys.hsv_to_rgb(hue, 1, 1), 1) for hue in (0.16, 0.33, 0.22, 0.42, 0.12)]
#: A plane with more pixels than this is drawn from a pyramid.
_MAX_AT_ONE_SCALE = 2**22
_PARTIAL_MILLISECONDS = 700


class ObjectLayers(QObject):
    def __init__(self, context: Context, guides: Guides) -> None:
        super().__init__(context)
        self._context, self._guides = context, guides
        self._objects = context.session.objects
        self._partial: PartialResult | None = None
        self._held_back: list[tuple[Image, int, Box]] = []
        self._refresh = QTimer(self, singleShot=True, interval=_PARTIAL_MILLISECONDS)
        self._refresh.timeout.connect(self._draw_partial_result)
        session = context.session
        session.objects.shown_changed.connect(self._draw_outlines)
        session.gestures.stepped.connect(self._show_step)
        session.results.segment_job.on(PartialResult, self._note_partial_result)
        session.results.segment_job.on(BlockDone, self._note_block)
        session.results.segment_job.ended.connect(self._end_partial_result)
        session.training.job.on(LabelsRead, self._note_held_back)
        session.training.started_over.connect(lambda: self._show_held_back([]))
        context.changed.connect(self._style_outlines)
        context.picture_shown.connect(self._show_picture)
        context.listen(context.viewer.dims.events.ndisplay, self._style_outlines)
        _mute_contour_warning(context)

    def _show_picture(self) -> None:
        self._partial = None
        self._draw_outlines()
        self._draw_labels()
        self._show_held_back(self._held_back)

    def _show_step(self, step: Step) -> None:
        if step.labels and step.picture is self._context.session.data.current:
            self._draw_labels()

    def _draw_labels(self) -> None:
        context, picture = self._context, self._context.session.data.current
        if not (reference := context.reference):
            return
        if not (picture and picture.painting):
            context.outputs.empty(LABELS, reference)
            return
        count = 1 + max(0, math.ceil(math.log(math.prod(reference.image.shape[-2:]) / _MAX_AT_ONE_SCALE, 4)))
        levels = [_DrawnLabels(picture.painting, 2**level) for level in range(count)]
        colours = DirectLabelColormap(
            color_dict=dict(enumerate([_BACKGROUND_COLOUR, *_OWN_COLOURS], 1)) | {None: "transparent"}
        )
        axes = "s" + reference.image.space
        self._show(LABELS, levels, axes, reference.transforms(), colormap=colours, opacity=0.4)

    def _draw_outlines(self) -> None:
        context, reference, shown = self._context, self._context.reference, self._objects.shown
        if not reference:
            return
        if shown and context.outputs.is_dismissed(OBJECTS):
            # Whoever deletes the layer wants it gone, until they choose outlines again.
            context.outputs.remove(OBJECTS)
            self._objects.show(Showing.NOTHING)
        elif shown and reference.shows(shown.segmentation.image):
            self._show_outlines(reference, shown.objects.stored, shown.segmentation.box, shown.segmentation.sample)
        else:
            context.outputs.empty(OBJECTS, reference)
        self._draw_bounds()

    def _show_outlines(self, reference: ReferenceLayer, objects: StoredArray, box: Box, sample: int | None) -> None:
        levels = [objects.array]
        if sample is not None:
            levels = [np.asarray(objects.array[...])]
        elif math.prod(box.shape[-2:]) > _MAX_AT_ONE_SCALE or objects.array.size > 4 * _MAX_AT_ONE_SCALE:
            levels += objects.coarser_levels
        transforms = reference.transforms(box.start, sample)
        self._show(OBJECTS, levels, objects.axes or "", transforms, colormap=_OUTLINE_COLOURS)
        self._style_outlines()

    def _show(self, role: str, levels: list[Any], axes: str, transforms: dict[str, Any], **style: Any) -> None:
        reference = cast(ReferenceLayer, self._context.reference)
        arranged = [Rearranged(level, axes, reference.axes) for level in levels]
        data = list(map(Deferred, arranged)) if len(levels) > 1 else arranged[0]
        # napari's cache would show what the layer held before.
        layer = self._context.outputs.show(
            role, "labels", data, transforms, multiscale=len(levels) > 1, cache=False, **style
        )
        layer.editable = False
        self._context.outputs.put_below(GUIDES, LABELS, OBJECTS)
        self._context.outputs.put_below(OBJECTS, LABELS)

    def _style_outlines(self) -> None:
        """napari has no contours in 3D, so there the objects are filled. They fade while one is in question."""
        if (layer := self._context.outputs.get(OBJECTS)) is not None:
            is_flat = min(self._context.viewer.dims.ndisplay, layer.ndim) == 2
            questions = self._context.session.questions
            is_asking = questions.is_finding_next or (questions.question and questions.question.proposal)
            style = (1, 0.25 if is_asking else 0.9) if is_flat else (0, 0.4)
            # Only on a change, so that the user may fill the objects with napari's own controls.
            if layer.metadata.get("style") != style:
                layer.metadata["style"] = layer.contour, layer.opacity = style

    def _draw_bounds(self) -> None:
        """A white box shows how far the outlines go, where that is less than the view."""
        shown, view = self._objects.shown, self._context.view
        part = shown.segmentation if shown and view and shown.segmentation.box & view.box != view.box else None
        is_catching_up = part and view and self._objects.is_live and part.box.size >= view.box.size
        # It would be taken for the box that is to be checked.
        is_hidden = is_catching_up or self._context.session.count_check.is_active
        self._guides.set("outlined", WHITE, [box_figure(part.sample or 0, part.box)] if part and not is_hidden else [])

    def _note_partial_result(self, event: PartialResult) -> None:
        self._partial = event
        # Not drawn at once: a run that soon ends would only flicker.
        self._refresh.start()

    def _note_block(self, event: BlockDone) -> None:
        if not self._refresh.isActive():
            self._refresh.start()

    def _draw_partial_result(self) -> None:
        reference, partial = self._context.reference, self._partial
        if reference and partial and reference.shows(partial.image) and not self._context.outputs.is_dismissed(OBJECTS):
            self._show_outlines(reference, partial.objects, partial.box, None)

    def _end_partial_result(self) -> None:
        self._partial = None
        self._draw_outlines()

    def _note_held_back(self, event: LabelsRead) -> None:
        raws = self._context.session.training.raws
        self._show_held_back([(raws[n], sample, box) for n, sample, box in event.held_back if n < len(raws)])

    def _show_held_back(self, boxes: list[tuple[Image, int, Box]]) -> None:
        self._held_back = boxes
        if reference := self._context.reference:
            figures = [box_figure(sample, box) for image, sample, box in boxes if reference.shows(image)]
            self._guides.set("held back", YELLOW, figures)


class _DrawnLabels(LazyArray):
    """Every `step`-th pixel of a painting, (samples, *space): 1 for marked background, and from 2 on for objects."""

    def __init__(self, painting: Painting, step: int) -> None:
        raw = painting.pair.raw
        self._painting = painting
        self._steps = np.array((1, step, step)[-len(raw.shape) :])
        super().__init__((raw.samples, *-(-np.array(raw.shape) // self._steps)), np.uint8)

    def read_box(self, box: Box) -> np.ndarray:
        values = np.zeros(box.shape, np.uint8)
        for sample, tile in self._painting.revisions():
            start, stop = (-(-np.array(corner) // self._steps) for corner in (tile.start, tile.stop))
            if (part := Box.at((sample, *start), (1, *(stop - start))) & box).size:
                first, last = part.start[1:] * self._steps, (np.array(part.stop[1:]) - 1) * self._steps
                picks = tuple(slice(None, None, step) for step in self._steps)
                ids, known = (array[picks] for array in self._painting.read(Box.at(first, last + 1 - first), sample))
                is_marked = (known != Known.NO) & (known != Known.IMPLIED)
                values[part.within(box)] = np.where(ids > 0, 2 + ids % len(_OWN_COLOURS), is_marked)
        return values


def _mute_contour_warning(context: Context) -> None:
    """On a switch to 3D, napari warns of each layer with contours before a plugin can hear of it and turn them off."""
    warnings.filterwarnings("ignore", "Contours are not displayed during 3D", module="napari")
    ours = warnings.filters[0]

    def unmute() -> None:
        with contextlib.suppress(ValueError):
            cast(list, warnings.filters).remove(ours)

    context.on_close(unmute)
