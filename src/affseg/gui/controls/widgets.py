"""The widgets and layouts that the panel is built from."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any, Literal

from qtpy.QtCore import QEvent, QObject, QSignalBlocker, Qt, Signal
from qtpy.QtGui import QColor, QIcon, QPixmap
from qtpy.QtWidgets import (
    QCheckBox,
    QComboBox,
    QFormLayout,
    QFrame,
    QGridLayout,
    QHBoxLayout,
    QLabel,
    QLineEdit,
    QPushButton,
    QScrollArea,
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
    """Highlight a label or the heading of a collapsible group. None removes the highlight."""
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
    """A control whose tooltip gives the reason while it is disabled."""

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

    def offer(self, options: dict[str, Any]) -> None:
        """Replace the options without a signal. If the chosen one is gone, that of None is chosen, or the first."""
        self.offer_all(list(options.items()))

    def offer_all(self, options: Sequence[tuple[str, Any]]) -> None:
        """As `offer`, for options whose titles may repeat."""
        chosen = self.value
        with QSignalBlocker(self):
            self._values = [value for _, value in options]
            self.clear()
            self.addItems([title for title, _ in options])
            self.value = chosen if chosen in self._values else None

    def set_silently(self, value: Any) -> None:
        """Select `value` without emitting a signal."""
        with QSignalBlocker(self):
            self.value = value


class Collapsible(QWidget):
    """A heading that shows or hides the `body` below it."""

    opened = Signal()

    def __init__(self, title: str, tooltip: str, body: QWidget) -> None:
        super().__init__()
        self.heading, self.body = QToolButton(), body
        self.heading.setCheckable(True)
        self.heading.setStyleSheet("QToolButton { background: none; border: none; padding: 0; }")
        set_tooltip(self.heading, tooltip)
        self.heading.toggled.connect(self._toggle)
        fill_column(self, self.heading, body)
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


def describe_progress(progress: Progress) -> str:
    """Such as "Measuring: 40%"."""
    return f"{progress.task}: {progress.done / progress.total:.0%}"


def swatch(colour: QColor, side: int) -> QIcon:
    pixmap = QPixmap(side, side)
    pixmap.fill(colour)
    return QIcon(pixmap)


def row(*widgets: QWidget) -> QWidget:
    holder = QWidget()
    holder.setLayout(_filled(QHBoxLayout(), *widgets))
    return holder


def column(*widgets: QWidget) -> QWidget:
    return fill_column(QWidget(), *widgets)


def fill_column(holder: QWidget, *widgets: QWidget) -> QWidget:
    """Stack `widgets` in `holder`, without margins."""
    holder.setLayout(_filled(QVBoxLayout(), *widgets))
    return holder


def fill_page(page: QWidget, *widgets: QWidget) -> None:
    """Stack `widgets` at the top of a page of the panel."""
    fill_column(page, *widgets)
    page.layout().setContentsMargins(4, 6, 4, 4)
    page.layout().setSpacing(6)
    page.layout().addStretch(1)


def grid(columns: int, *widgets: QWidget) -> QWidget:
    holder = QWidget()
    layout = _filled(QGridLayout(holder))
    for place, widget in enumerate(widgets):
        layout.addWidget(widget, *divmod(place, columns))
    return holder


def scrolling(page: QWidget) -> QScrollArea:
    area = _VerticalScroll(widgetResizable=True, frameShape=QFrame.Shape.NoFrame)
    area.setWidget(page)
    return area


class _VerticalScroll(QScrollArea):
    """A scroll area that is as wide as its content and a scroll bar, so that it scrolls only vertically."""

    def event(self, event: Any) -> bool:
        if event.type() == QEvent.Type.LayoutRequest and (content := self.widget()):
            self.setMinimumWidth(content.minimumSizeHint().width() + self.verticalScrollBar().sizeHint().width())
        return super().event(event)

    def keyPressEvent(self, event: Any) -> None:
        # With these, napari steps through the planes.
        if event.key() in (Qt.Key.Key_Left, Qt.Key.Key_Right):
            event.ignore()
        else:
            super().keyPressEvent(event)


def form(rows: Mapping[Any, QWidget | None]) -> QWidget:
    """Two columns. A key is a title or a widget; one whose value is None takes the whole row."""
    holder = QWidget()
    layout = _filled(QFormLayout(holder))
    layout.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    for title, widget in rows.items():
        if widget is None:
            layout.addRow(title)
        else:
            layout.addRow(title, widget)
    return holder


def _filled(layout: Any, *widgets: QWidget) -> Any:
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(3)
    for widget in widgets:
        layout.addWidget(widget)
    return layout
