"""The Review step's group of edits that act on all objects at once."""

from qtpy.QtCore import QSignalBlocker

from affseg.analysis.correcting import edits, holes
from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.journal import Filters
from affseg.gui.controls.widgets import Button, CheckBox, Collapsible, SpinBox, column, form, row
from affseg.session.review import ReviewController

_TITLE = "Filters and holes"
_TOOLTIP = "Objects that a filter hides are not saved or measured."
_SPARED = " Objects that you have corrected or confirmed stay. The table's column 'voxels' shows the sizes."


class FiltersGroup(Collapsible):
    def __init__(self, review: ReviewController) -> None:
        self._review, self._shown, self._is_corrected = review, Filters(), False
        self.smallest = self._size_box("Hide objects with fewer pixels or voxels than this." + _SPARED)
        self.largest = self._size_box("Hide objects with more pixels or voxels than this." + _SPARED)
        self.at_border = CheckBox(
            "Hide objects at the border", "Objects that the edge of the image cuts off would bias measurements of size."
        )
        self.at_border.clicked.connect(self._filter)
        self.fill_all = Button(
            "Fill all holes",
            "Give the background that one object encloses to that object.",
            lambda: review.do(lambda corrected, monitor: holes.fill_holes(corrected, None, monitor)),
        )
        self.discard = Button(
            "Discard corrections",
            "Go back to what the network found. Undo brings your corrections back.",
            lambda: review.do(lambda *_: edits.discard_all()),
        )
        sizes = form({"Smallest": self.smallest, "Largest": self.largest})
        body = column(sizes, self.at_border, row(self.fill_all, self.discard))
        super().__init__(_TITLE, _TOOLTIP, body)

    def block(self, reason: str | None) -> None:
        for control in (self.smallest, self.largest, self.at_border, self.fill_all):
            control.block(reason)
        self.discard.block(reason or (None if self._is_corrected else "Nothing has been corrected."))

    def show_state(self, corrected: Corrected) -> None:
        self._shown = filters = corrected.filters
        for box, size in ((self.smallest, filters.smallest), (self.largest, filters.largest)):
            box.setSuffix(" pixels" if corrected.ndim == 2 else " voxels")
            with QSignalBlocker(box):
                box.setValue(size or 0)
        self.at_border.setChecked(filters.at_border)
        self._is_corrected = corrected.has_corrections
        self.retitle(f"{_TITLE} ({corrected.filtered:,} hidden)" if corrected.filtered else _TITLE)

    def _size_box(self, tooltip: str) -> SpinBox:
        box = SpinBox(tooltip, maximum=2**31 - 1, singleStep=10, specialValueText="any size", keyboardTracking=False)
        box.valueChanged.connect(lambda: self._filter())
        return box

    def _filter(self) -> None:
        sizes = {"smallest": self.smallest.value(), "largest": self.largest.value() or None}
        if (filters := Filters(**sizes, at_border=self.at_border.isChecked())) != self._shown:
            self._shown = filters
            self._review.do(lambda *_: edits.set_filters(filters))
