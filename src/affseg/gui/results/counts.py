"""The controls of counting by dots in whole pictures, which are shown once the project has dots or can count."""

import re

from qtpy.QtWidgets import QLabel, QWidget

from affseg.gui.context import Context
from affseg.gui.controls.dialogs import ask_where_to_save
from affseg.gui.controls.widgets import Button, Label, describe_progress, fill_column, row
from affseg.text import counted

_UNTRAINED = "Set dots, mark a box of them as complete, and let it train."


class CountsGroup(QWidget):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context, self._counting = context, context.session.counting
        self._totals = ""
        self.whole = Button("This picture", "Count all of this picture. Your dots count as they are.", self._count_one)
        self.all = Button("All pictures", "Count every picture of the list.", self._count_all)
        self.save = Button("Save...", "Save a row for each dot that was counted, as CSV.", self._ask_where_to_save)
        self.cancel = Button("Cancel", "Stop counting.", self._counting.job.cancel)
        self.result = Label()
        fill_column(self, row(QLabel("Count"), self.whole, self.all, self.save), row(self.result, self.cancel))
        self._counting.job.succeeded.connect(self._add_up)
        context.session.gestures.stepped.connect(self._add_up)
        context.picture_shown.connect(self._add_up)
        context.changed.connect(self._update)

    def _count_one(self) -> None:
        with self._context.user_action():
            if picture := self._context.session.data.current:
                self._counting.count([picture])

    def _count_all(self) -> None:
        with self._context.user_action():
            self._counting.count(self._context.session.data.pictures)

    def _ask_where_to_save(self) -> None:
        pictures = list(self._counting.counts.pictures) if self._counting.counts else []
        name = re.sub(r"[^\w -]+", "-", pictures[0].name) + "-dots" if len(pictures) == 1 else "dots"
        with self._context.user_action():
            if path := ask_where_to_save(self, "Save the dots", name, {"CSV (*.csv)": ".csv"}):
                self._counting.save(path)

    def _add_up(self) -> None:
        data = self._context.session.data
        totals = {picture: total for picture in data.pictures if (total := self._counting.total(picture)) is not None}
        parts = [f"{totals[data.current]:,} in this picture"] if data.current in totals else []
        if len(totals) > len(parts):
            parts.append(f"{sum(totals.values()):,} in {counted(len(totals), 'picture')}")
        self._totals = f"Counted {', and '.join(parts)}" if parts else ""

    def _update(self) -> None:
        session, job = self._context.session, self._counting.job
        can_count = session.model.source.can_count
        self.setVisible(can_count or session.dots.is_on or session.data.has_dots)
        busy = "Wait for it to finish, or cancel it." if job.is_running else None
        reason = busy or (None if can_count else _UNTRAINED) or (None if session.data.image else "Open an image first.")
        self.whole.block(reason)
        self.all.block(reason)
        self.save.block(busy or (None if self._totals else "Count a picture first."))
        self.cancel.setVisible(job.is_running)
        if job.is_running:
            self.result.set_text(describe_progress(job.progress) if job.progress else "Counting...")
        else:
            ending = ", with an earlier model." if self._counting.is_outdated else "."
            self.result.set_text(self._totals and self._totals + ending)
