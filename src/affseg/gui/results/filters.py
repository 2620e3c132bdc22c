"""The edits that act on all objects at once, in one picture or in all."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from qtpy.QtCore import QSignalBlocker
from qtpy.QtWidgets import QLabel

from affseg.analysis.correcting import edits, holes
from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.journal import Filters
from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, CheckBox, Collapsible, ComboBox, SpinBox, column, form, row
from affseg.session.gestures import ResultEdit
from affseg.session.objects import Showing

_TITLE = "Filters, holes and seeds"
_TOOLTIP = "Objects that a filter hides are not saved or measured."
_SPARED = " Objects that you have corrected or confirmed stay. The table's column 'voxels' shows the sizes."
_SEEDS = "Split, join and remove objects until each holds one of another kind, as a cell holds one nucleus."


class FiltersGroup(Collapsible):
    def __init__(self, context: Context) -> None:
        self._context, self._shown = context, Filters()
        self._gestures = context.session.gestures
        self.smallest = self._size_box("Hide objects with fewer pixels or voxels than this." + _SPARED)
        self.largest = self._size_box("Hide objects with more pixels or voxels than this." + _SPARED)
        self.at_border = CheckBox(
            "Hide those at the border", "Objects that the edge of the image cuts off would bias measurements of size."
        )
        self.at_border.clicked.connect(self._filter)
        self.fill_all = Button(
            "Fill holes",
            "Give the background that one object encloses to that object.",
            lambda: self._edit("fill holes", holes.fill_holes),
        )
        self.discard = Button(
            "Discard corrections",
            "Show this picture's objects as the network found them. Your labels stay, and go on teaching it.",
            self._discard,
        )
        everywhere = context.session.all_pictures
        self.filter_all = Button(
            "Filter all alike",
            "Give every segmented picture the filters of this one.",
            lambda: self._in_all(lambda: everywhere.filter(self._shown)),
        )
        self.seeds = ComboBox(_SEEDS, {kind.name: kind for kind in context.session.kinds.others})
        self.seed = Button("Here", f"In this picture. {_SEEDS}", self._seed)
        self.seed_all = Button(
            "In all", f"In all pictures. {_SEEDS}", lambda: self._in_all(lambda: everywhere.seed(self.seeds.value))
        )
        self.undo_all = Button(
            "Undo in all", "Take back what was last done to all pictures.", lambda: self._in_all(everywhere.undo)
        )
        body = column(
            form({"Smallest": self.smallest, "Largest": self.largest}),
            row(self.at_border, self.filter_all),
            row(QLabel("One in each"), self.seeds, self.seed, self.seed_all),
            row(self.fill_all, self.discard, self.undo_all),
        )
        super().__init__(_TITLE, _TOOLTIP, body)
        context.changed.connect(self._update)

    def _edit(self, name: str, make_edit: ResultEdit) -> None:
        with self._context.user_action():
            self._context.session.objects.show(Showing.RESULT)
            self._gestures.do(name, make_edit=make_edit)

    def _in_all(self, command: Callable[[], None]) -> None:
        with self._context.user_action():
            command()

    def _seed(self) -> None:
        if picture := self._context.session.data.current:
            self._edit("one for each seed", partial(self.seeds.value.seed, replace(picture)))

    def _discard(self) -> None:
        with self._context.user_action():
            self._gestures.discard_corrections()

    def _update(self) -> None:
        objects, everywhere = self._context.session.objects, self._context.session.all_pictures
        busy = "Wait for the work on all pictures to end." if everywhere.job.is_running else None
        reason = busy or self._context.result_blocker
        for control in (self.smallest, self.largest, self.at_border, self.fill_all):
            control.block(reason)
        # The journal of this picture has one writer at a time.
        reason_for_all = reason or ("Your last change is being applied." if objects.is_busy else None)
        no_seeds = None if self.seeds.count() else "First add a kind of object, at the top of the panel."
        self.filter_all.block(reason_for_all)
        for control in (self.seeds, self.seed, self.seed_all):
            control.block(no_seeds or reason_for_all)
        self.undo_all.block(reason_for_all or (None if everywhere.can_undo else "Nothing has been done to all."))
        corrected = objects.result_here
        self.discard.block(
            reason or (None if corrected and corrected.has_corrections else "Nothing has been corrected.")
        )
        if corrected and not objects.is_busy:
            self._show_filters(corrected)

    def _show_filters(self, corrected: Corrected) -> None:
        self.retitle(f"{_TITLE} ({corrected.filtered:,} hidden)" if corrected.filtered else _TITLE)
        suffix = " pixels" if corrected.ndim == 2 else " voxels"
        # Setting a field would undo what the user is typing.
        if (corrected.filters, suffix) == (self._shown, self.smallest.suffix()):
            return
        self._shown = filters = corrected.filters
        for box, size in ((self.smallest, filters.smallest), (self.largest, filters.largest)):
            box.setSuffix(suffix)
            with QSignalBlocker(box):
                box.setValue(size or 0)
        self.at_border.setChecked(filters.at_border)

    def _size_box(self, tooltip: str) -> SpinBox:
        box = SpinBox(tooltip, maximum=2**31 - 1, singleStep=10, specialValueText="any size", keyboardTracking=False)
        box.valueChanged.connect(lambda: self._filter())
        return box

    def _filter(self) -> None:
        sizes = {"smallest": self.smallest.value(), "largest": self.largest.value() or None}
        if (filters := Filters(**sizes, at_border=self.at_border.isChecked())) != self._shown:
            self._shown = filters
            self._edit("filter", lambda *_: edits.set_filters(filters))
