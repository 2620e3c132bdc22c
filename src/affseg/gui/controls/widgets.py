"""The small parts that the panel is built from."""

from collections.abc import Callable, Mapping
from html import escape
from typing import Any, Literal

from qtpy.QtCore import QEvent, QObject, Qt, Signal
from qtpy.QtWidgets import (
    QCheckBox,
    QComboBox,
    QFormLayout,
    QHBoxLayout,
    QLabel,
    QLineEdit,
    QPushButton,
    QSizePolicy,
    QSlider,
    QSpinBox,
    QToolButton,
    QVBoxLayout,
    QWidget,
)

from affseg.progress import Progress

Tone = Literal["news", "warning", "error"]

#: Each brings its own background, since no colour of text can be read in both of napari's themes.
_TONES = {"news": ("white", "#35618f"), "warning": ("black", "#f0c05a"), "error": ("white", "#b23a29")}


def set_tone(widget: QWidget, tone: Tone | None) -> None:
    """Make a text or the heading of a fold stand out; with None, plain again."""
    style = "color: {}; background: {}; padding: 2px; border-radius: 3px;".format(*_TONES[tone]) if tone else ""
    # Without a selector, the style would reach its tooltip too.
    widget.setStyleSheet(f"{widget.metaObject().className()} {{ {style} }}")


def set_tooltip(widget: QWidget, text: str) -> None:
    # Qt takes a tooltip for HTML if it looks like it, and wraps it only then.
    widget.setToolTip(f"<p>{escape(text)}</p>")


class _WheelFilter(QObject):
    def eventFilter(self, watched: Any, event: Any) -> bool:
        if is_wheel := event.type() == QEvent.Type.Wheel:
            event.ignore()
        return is_wheel


def ignore_wheel(widget: QWidget) -> None:
    """Let the wheel scroll the panel, and not change whichever control passes under the mouse."""
    widget.installEventFilter(_WheelFilter(widget))


class _Blockable:
    """A control that says, while it is disabled, why."""

    explanation = ""

    def block(self: Any, reason: str | None) -> None:
        self.setEnabled(not reason)
        set_tooltip(self, reason or self.explanation)


class Button(QPushButton, _Blockable):
    def __init__(self, text: str, tooltip: str, action: Callable[[], object]) -> None:
        super().__init__(text)
        self.explanation = tooltip
        self.clicked.connect(lambda: action())
        self.block(None)


class CheckBox(QCheckBox, _Blockable):
    def __init__(self, text: str, tooltip: str) -> None:
        super().__init__(text)
        self.explanation = tooltip
        self.block(None)


class SpinBox(QSpinBox, _Blockable):
    def __init__(self, tooltip: str, **properties: Any) -> None:
        super().__init__(**properties)
        self.explanation = tooltip
        ignore_wheel(self)
        self.block(None)


class Slider(QSlider, _Blockable):
    def __init__(self, tooltip: str) -> None:
        super().__init__(Qt.Orientation.Horizontal, minimum=0, maximum=100, pageStep=5)
        self.explanation = tooltip
        ignore_wheel(self)
        self.block(None)


class LineEdit(QLineEdit):
    def __init__(self, tooltip: str, placeholder: str = "") -> None:
        super().__init__(placeholderText=placeholder)
        set_tooltip(self, tooltip)


class Label(QLabel):
    """Wrapped text that is never read as HTML, and takes no room while it is empty."""

    def __init__(self, text: str = "") -> None:
        super().__init__()
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setWordWrap(True)
        self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.setMinimumWidth(1)
        self.set_text(text)

    def set_text(self, text: str) -> None:
        self.setText(text)
        if self.parent() or not text:
            self.setVisible(bool(text))


class ComboBox(QComboBox, _Blockable):
    """A drop-down list of titled values, which long titles do not widen."""

    def __init__(self, tooltip: str, options: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.explanation = tooltip
        self.block(None)
        ignore_wheel(self)
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.setMinimumContentsLength(6)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self._values: list[Any] = []
        self.offer(options or {})

    @property
    def value(self) -> Any:
        return self._values[self.currentIndex()] if 0 <= self.currentIndex() < len(self._values) else None

    @value.setter
    def value(self, value: Any) -> None:
        self.setCurrentIndex(self._values.index(value) if value in self._values else 0)

    def offer(self, options: dict[str, Any], otherwise: Any = None) -> None:
        """Replace the options without a signal. If the chosen one is gone, `otherwise` is chosen, or the first."""
        chosen, blocked = self.value, self.blockSignals(True)
        self._values = list(options.values())
        self.clear()
        self.addItems(list(options))
        self.value = chosen if chosen in self._values else otherwise
        self.blockSignals(blocked)


class Collapsible(QWidget):
    """A heading that shows or hides what is `body`."""

    opened = Signal()

    def __init__(self, title: str, tooltip: str, body: QWidget) -> None:
        super().__init__()
        self.heading, self.body = QToolButton(), body
        self.heading.setCheckable(True)
        self.heading.setStyleSheet("QToolButton { background: none; border: none; padding: 0; }")
        set_tooltip(self.heading, tooltip)
        self.heading.toggled.connect(self._toggle)
        self.setLayout(_filled(QVBoxLayout(), self.heading, body))
        self._title = title
        self._toggle(False)

    def retitle(self, title: str) -> None:
        self._title = title
        self.heading.setText(f"{'▾' if self.heading.isChecked() else '▸'} {title}")

    def _toggle(self, is_open: bool) -> None:
        self.body.setVisible(is_open)
        self.retitle(self._title)
        if is_open:
            self.opened.emit()


class Section(QWidget):
    """One step of the panel, which can be folded up to its bold title and what is beside that."""

    def fill(self, title: str, beside_title: QWidget, *rows: QWidget) -> None:
        self.whole_step = Collapsible(title, "Show or hide this step.", column(*rows))
        heading = self.whole_step.heading
        heading.setStyleSheet(heading.styleSheet() + "QToolButton { font-weight: bold; }")
        left = row(heading)
        left.layout().addStretch()
        left.setMinimumWidth(heading.fontMetrics().horizontalAdvance("▾ Annotate") + 20)
        top = row(left, beside_title)
        top.layout().setStretchFactor(beside_title, 1)
        # The title stays on the left while what is beside it is hidden.
        top.layout().addStretch()
        self.whole_step.layout().insertWidget(0, top)
        self.setLayout(_filled(QVBoxLayout(), self.whole_step))
        self.unfold()

    @property
    def is_unfolded(self) -> bool:
        return self.whole_step.heading.isChecked()

    def add(self, widget: QWidget) -> None:
        self.whole_step.body.layout().addWidget(widget)

    def unfold(self) -> None:
        self.whole_step.heading.setChecked(True)

    def fold_up(self) -> None:
        self.whole_step.heading.setChecked(False)


def describe_progress(progress: Progress) -> str:
    """Such as "Measuring: 40%"."""
    return f"{progress.task}: {progress.done / progress.total:.0%}"


def row(*widgets: QWidget) -> QWidget:
    holder = QWidget()
    holder.setLayout(_filled(QHBoxLayout(), *widgets))
    return holder


def column(*widgets: QWidget) -> QWidget:
    holder = QWidget()
    holder.setLayout(_filled(QVBoxLayout(), *widgets))
    return holder


def side_by_side(control: QWidget, *folds: Collapsible) -> QWidget:
    """Folds whose headings share a row with a `control`, above their bodies."""
    headings = row(control, *(fold.heading for fold in folds))
    headings.layout().setSpacing(10)
    for fold in folds:
        fold.setVisible(fold.heading.isChecked())
        fold.heading.toggled.connect(fold.setVisible)
    # The shortest body comes first, where it is not pushed out of sight.
    return column(headings, *reversed(folds))


def form(rows: Mapping[Any, QWidget | None]) -> QWidget:
    """Two columns. A key is a title or a widget; one whose value is None takes the whole row."""
    holder = QWidget()
    layout = _filled(QFormLayout(holder))
    layout.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    for title, widget in rows.items():
        layout.addRow(title) if widget is None else layout.addRow(title, widget)
    return holder


def _filled(layout: Any, *widgets: QWidget) -> Any:
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(3)
    for widget in widgets:
        layout.addWidget(widget)
    return layout
