"""The row that is always in sight about the objects: whether they are live or finished, and how many there are."""

from qtpy.QtWidgets import QWidget
from superqt import QElidingLabel

from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, ComboBox, describe_progress, fill_column, row
from affseg.session.objects import Showing
from affseg.text import counted


class ObjectsBar(QWidget):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context, self._objects = context, context.session.objects
        self.showing = ComboBox(
            "Live outlines follow your view and the network as it learns. The finished result is what is counted, "
            "measured and saved. Your gestures hold in both."
        )
        self.showing.setFixedWidth(144)
        self.count = QElidingLabel()
        self.cancel = Button("Cancel", "Stop, and change nothing.", self._cancel)
        fill_column(self, row(self.showing, self.count, self.cancel))
        self.showing.activated.connect(lambda _: self._choose())
        context.changed.connect(self._update)

    def _choose(self) -> None:
        with self._context.user_action():
            self._objects.show(self.showing.value)

    def _cancel(self) -> None:
        self._objects.job.cancel()
        self._context.session.questions.job.cancel()

    def _describe(self) -> str:
        session, shown = self._context.session, self._objects.shown
        if session.dots.is_alone:
            return self._describe_count()
        if not shown:
            can_outline = session.model.can_segment and not session.preview.has_failed
            is_coming = self._objects.is_live and (session.first_guess.job.is_running or can_outline)
            return "Outlining..." if is_coming and self._context.view else ""
        text = counted(shown.count, "object") if shown.segmentation.sample is None else f"{shown.count:,} in view"
        if self._objects.is_live:
            return text if session.model.is_ready else f"{text}: first guess"
        return f"{text}, of an earlier model" if session.results.is_outdated else text

    def _describe_count(self) -> str:
        """The dots and the peaks that they leave standing: in the whole picture, or as far as they are in view."""
        session, view = self._context.session, self._context.view
        counting, picture = session.counting, session.data.current
        if picture and not counting.is_live:
            return f"Count: {counting.total(picture):,} in this picture"
        if view and (count := counting.count_in(view)) is not None:
            is_plane = view.box.shape[:-2] == (1,)
            return f"Count: {count:,} in view{' on this plane' if is_plane else ''}"
        return ""

    def _update(self) -> None:
        session, image = self._context.session, self._context.session.data.image
        has_result = image is not None and session.results.is_of(image)
        options = {option.value: option for option in Showing if has_result or option is not Showing.RESULT}
        if len(options) != self.showing.count():
            self.showing.offer(options)
        self.showing.set_silently(self._objects.showing)
        self.showing.block("Dots have no outlines." if session.dots.is_alone else None)
        progress = self._objects.job.progress or session.questions.job.progress
        is_slow = progress is not None and progress.done > 0
        self.cancel.setVisible(is_slow)
        self.count.setText(describe_progress(progress) if progress and is_slow else self._describe())
