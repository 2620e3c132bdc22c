"""The two layers of counting: the density, and the user's dots with the peaks. Complete boxes are guides."""

import numpy as np
from napari.utils.colormaps import Colormap
from napari.utils.colormaps.standardize_color import transform_color
from qtpy.QtCore import QObject

from affseg.gui.context import Context
from affseg.gui.viewer.guides import BLUE, CYAN, YELLOW, Guides, box_figure, nearby_points_figure
from affseg.gui.viewer.outputs import GUIDES, LABELS, OBJECTS
from affseg.gui.viewer.reference_layer import ReferenceLayer
from affseg.ops.dots import NEAR_PLANES
from affseg.session.gestures import Step
from affseg.training.events import DotsRead

DENSITY, DOTS = "density", "dots"
#: Clear where there is no density, so that the image stays visible.
_DENSITY_COLOURS = Colormap([(1, 0, 1, 0), (1, 0, 1, 1)], name="density")
#: In pixels of the image, and at least and at most in pixels of the screen.
_MARKER_SIZE, _MARKER_LIMITS = 6, (8, 16)
#: In the 3D view, the image would hide them otherwise.
_BLENDING = "translucent_no_depth"


class DotLayers(QObject):
    """A layer that the user has deleted comes back with their next dot, or their next count."""

    def __init__(self, context: Context, guides: Guides) -> None:
        super().__init__(context)
        self._context, self._guides = context, guides
        session = context.session
        session.counting.changed.connect(self._draw)
        session.counting.job.succeeded.connect(lambda: self._bring_back(DENSITY, DOTS))
        session.gestures.stepped.connect(self._show_step)
        session.training.job.on(DotsRead, self._show_held_back)
        session.training.started_over.connect(lambda: guides.clear("held-back dots"))
        context.picture_leaving.connect(lambda: context.outputs.remove(DENSITY, DOTS))
        context.picture_shown.connect(lambda: self._bring_back(DENSITY, DOTS))

    def _show_step(self, step: Step) -> None:
        if step.dots:
            self._bring_back(DOTS)

    def _bring_back(self, *roles: str) -> None:
        outputs = self._context.outputs
        outputs.remove(*filter(outputs.is_dismissed, roles))
        self._draw()

    def _draw(self) -> None:
        reference, image = self._context.reference, self._context.session.data.image
        if reference and image and reference.shows(image):
            self._draw_density(reference)
            self._draw_marks(reference)

    def _draw_density(self, reference: ReferenceLayer) -> None:
        outputs, density = self._context.outputs, self._context.session.counting.density
        layer = outputs.get(DENSITY)
        if outputs.is_dismissed(DENSITY) or (layer is not None and layer.metadata["density"] is density):
            return
        if density is None:
            outputs.remove(DENSITY)
            return
        data = reference.arranged(density.values, reference.image.space)
        transforms = reference.transforms(density.box.start, density.sample)
        style = {"colormap": _DENSITY_COLOURS, "contrast_limits": (0, 1), "opacity": 0.5, "rgb": False}
        layer = outputs.show(DENSITY, "image", data, transforms, blending=_BLENDING, **style)
        layer.metadata["density"] = density
        for upper in (DOTS, GUIDES, OBJECTS, LABELS):
            outputs.put_below(upper, DENSITY)

    def _draw_marks(self, reference: ReferenceLayer) -> None:
        session = self._context.session
        dotted, density = session.data.current and session.data.current.dots, session.counting.density
        pictures = dotted.pictures if dotted else {}
        own = {sample: dotted.points(sample) for sample in pictures} if dotted else {}
        found = {}
        if density:
            peaks = dotted.unsettled(density.sample, density.peaks, density.sigma) if dotted else density.peaks
            found[density.sample] = peaks
        boxes = [box_figure(sample, box) for sample, picture in pictures.items() for box in picture.boxes]
        self._guides.set("complete boxes", BLUE, boxes)
        if "z" in reference.image.space:
            for kind, colour, by_sample in (("nearby dots", YELLOW, own), ("nearby peaks", CYAN, found)):
                self._guides.set(kind, colour, [nearby_points_figure(*item, NEAR_PLANES) for item in by_sample.items()])
        if not self._context.outputs.is_dismissed(DOTS):
            self._draw_points(reference, own, found)

    def _draw_points(self, reference: ReferenceLayer, own: dict[int, np.ndarray], found: dict[int, np.ndarray]) -> None:
        """Those that the user has set as yellow discs, and those that are found as rings. Each is by sample."""
        parts = [reference.to_data(points, sample) for sample, points in (*own.items(), *found.items())]
        points = np.concatenate([np.empty((0, reference.layer.ndim)), *parts])
        outputs = self._context.outputs
        if not len(points) and outputs.get(DOTS) is None:
            return
        style = {"size": _MARKER_SIZE, "canvas_size_limits": _MARKER_LIMITS, "border_width": 0.15}
        layer = outputs.show(DOTS, "points", points, reference.transforms(), blending=_BLENDING, **style)
        layer.editable = False
        if len(points):
            is_found = (np.arange(len(points)) >= sum(map(len, own.values()))).astype(int)
            layer.size = np.array([0.6, 1])[is_found] * _MARKER_SIZE
            layer.face_color = transform_color([YELLOW, "transparent"])[is_found]
            layer.border_color = transform_color(["black", CYAN])[is_found]

    def _show_held_back(self, event: DotsRead) -> None:
        raws, reference = self._context.session.training.raws, self._context.reference
        if reference:
            here = [number for number, raw in enumerate(raws) if reference.shows(raw)]
            figures = [box_figure(sample, box) for number, sample, box in event.held_back if number in here]
            self._guides.set("held-back dots", YELLOW, figures)
