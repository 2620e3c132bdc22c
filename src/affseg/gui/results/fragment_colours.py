"""A layer that gives each fragment of the corrected objects a colour, which is looked up as it is drawn."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from napari import layers

from affseg.analysis.correcting.corrected import Corrected
from affseg.gui.context import Context
from affseg.gui.measure.overlays import show_overlay
from affseg.gui.measure.sources import MeasuredLayer
from affseg.gui.viewer.outputs import OBJECTS, set_visible
from affseg.inference.result import apply_lut
from affseg.store.image import ImageSpec, Labels


def colour_fragments(
    context: Context, role: str, corrected: Corrected, numbers: np.ndarray, colours: Sequence[str], **style: Any
) -> Any:
    """Give each fragment the colour `colours[number - 1]`, and none for 0. Returns None without an objects layer."""
    objects, reference = context.outputs.get(OBJECTS), context.reference
    if objects is None or not (reference and context.session.results.is_of(reference.image)):
        return None
    stored = apply_lut(corrected.fragments.stored, numbers.astype(np.uint8))
    arrays = (stored.array, *stored.coarser_levels) if objects.multiscale else (stored.array,)
    levels = [Labels(replace(stored, array=array), ImageSpec()) for array in arrays]
    subject = MeasuredLayer(objects, corrected, reference, corrected.segmentation.box.start)
    return show_overlay(context, role, subject, levels, colours, cache=False, **style)


class ClearView:
    """Hides the other labels layers while a layer of fragment colours is shown, since their colours would mix."""

    def __init__(self, context: Context, role: str) -> None:
        self._context, self._role = context, role
        self._hidden: list[Any] = []

    def switch(self, *, is_on: bool) -> None:
        present, own = self._context.viewer.layers, self._context.outputs.get(self._role)
        if is_on:
            self._hidden += [it for it in present if isinstance(it, layers.Labels) and it.visible and it is not own]
        for layer in self._hidden:
            if layer in present:
                set_visible(layer, not is_on)
        self._hidden = self._hidden if is_on else []
