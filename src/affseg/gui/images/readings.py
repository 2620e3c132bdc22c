"""The other ways to read the raw image: its axes where they are in doubt, and the levels of its pyramid."""

from collections.abc import Callable
from typing import Any

from qtpy.QtWidgets import QLabel, QWidget

from affseg.geometry import format_shape
from affseg.gui.context import Context
from affseg.gui.controls.widgets import ComboBox, fill_column, row, set_tone
from affseg.gui.images.picture_layers import PictureLayers
from affseg.gui.viewer.layers import origin_of
from affseg.store.axes import other_axes
from affseg.store.browsing import levels_of
from affseg.store.image import Image, Raster

_FIXED = "This cannot change once the image has been labelled."


class Readings(QWidget):
    def __init__(self, context: Context, layers: PictureLayers) -> None:
        super().__init__()
        self._context = context
        #: For the path of each level that has been seen, all levels of its pyramid. A level knows only the coarser.
        self._pyramids: dict[str | None, list[Raster]] = {}
        self.question = QLabel()
        self.axes = ComboBox("The file does not say what its axes are. If the guess is wrong, pick another reading.")
        self.level = ComboBox("The level of the pyramid to learn from and to segment. A coarser one is faster.")
        self._axes_row, self._level_row = row(self.question, self.axes), row(QLabel("Level"), self.level)
        fill_column(self, self._axes_row, self._level_row)
        self.axes.activated.connect(lambda _: self._pick(layers.set_axes, self.axes.value))
        self.level.activated.connect(lambda _: self._pick(layers.reread, self.level.value))
        layers.changed.connect(self._offer)

    def _pick(self, action: Callable[[Any], None], value: Any) -> None:
        with self._context.user_action():
            action(value)

    def _offer(self) -> None:
        reference, picture = self._context.reference, self._context.session.data.current
        layer, image = (reference.layer, reference.image) if reference else (None, None)
        is_fixed = bool(picture and picture.painting)
        in_doubt = image is not None and not is_fixed and self._offer_axes(image)
        has_levels = image is not None and self._offer_levels(origin_of(layer) or image)
        self.level.block(_FIXED if is_fixed else None)
        self._axes_row.setVisible(in_doubt)
        self._level_row.setVisible(has_levels)
        self.setVisible(in_doubt or has_levels)

    def _offer_axes(self, image: Image) -> bool:
        shape, is_folder = image.stored.array.shape, bool(image.stored.files)
        others = other_axes(image.axes, shape)
        is_unstated = not image.stored.axes and (image.axes_are_guessed or image.source.axes)
        if not (others and (is_folder or is_unstated)):
            return False
        # The description of the current axes is found among the alternatives to any other.
        meanings = other_axes(next(iter(others)), shape) | others
        self.axes.offer({f"{meanings[axes]} ({axes})": axes for axes in sorted(meanings, reverse=True)})
        self.axes.value = image.axes
        is_answered = bool(image.source.axes)
        question = "One stack, or not?" if is_folder else "A guess:"
        self.question.setText("Read as" if is_answered else question)
        set_tone(self.question, None if is_answered else "warning")
        return True

    def _offer_levels(self, image: Raster) -> bool:
        if image.source.path not in self._pyramids and len(image.stored.level_paths) > 1:
            levels = levels_of(image)
            self._pyramids |= {level.source.path: levels for level in levels}
        levels = self._pyramids.get(image.source.path, [])
        self.level.offer({f"{n}: {format_shape(level.shape)}": level for n, level in enumerate(levels)})
        self.level.value = next((level for level in levels if level.source.path == image.source.path), None)
        return bool(levels)
