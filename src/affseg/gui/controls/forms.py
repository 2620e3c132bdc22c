"""Forms made from the declarations of the settings."""

from typing import Any, Literal, get_args, get_origin

from magicgui.widgets import CheckBox, ComboBox, LineEdit, SpinBox
from psygnal import Signal
from qtpy.QtCore import QSignalBlocker
from qtpy.QtWidgets import QAbstractSpinBox, QDoubleSpinBox, QLabel, QWidget

from affseg.errors import InputError
from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, Label, Slider, column, form, ignore_wheel, row, set_tooltip
from affseg.settings.choices import FIELDS, apply, format_value, parse_choices, unit_of, value_of

#: Readable on a dark and on a light theme.
_HELP_STYLE = "QLabel { color: #8a8f98; padding-bottom: 7px; }"


class SettingsForm:
    """The settings of one section. Editing an automatic value makes it the user's choice."""

    def __init__(self, context: Context, section: str, *, explained: bool = False) -> None:
        """In a form that is `explained`, each setting's help stands below it, and not only in its tooltip."""
        self._context = context
        self._settings = context.session.settings
        self.fields = {key: _field(key) for key in FIELDS if key.startswith(f"{section}.")}
        for key, field in self.fields.items():
            # Text counts once it is complete, not at every key.
            signal = field.native.editingFinished if isinstance(field, LineEdit) else field.changed
            signal.connect(lambda *_, key=key: self._edited(key))
        self.reset = Button("Back to automatic", "Forget what you changed here.", self._reset)
        self.widget: QWidget = column(_lay_out(self.fields, explained), self.reset)
        self.widget.setContentsMargins(10, 0, 0, 0)
        self._settings.automatic_changed.connect(self._show)
        self._settings.changed.connect(self._show)
        self._show()

    def _effective_values(self) -> dict[str, Any]:
        """The automatic values, overridden by the user's choices."""
        settings = apply(self._settings.automatic, self._settings.choices)
        values = {key: value_of(settings, key) for key in self.fields}
        return {key: format_value(v) if isinstance(self.fields[key], LineEdit) else v for key, v in values.items()}

    def _show(self) -> None:
        choices, values = self._settings.choices, self._effective_values()
        for key, field in self.fields.items():
            is_being_typed = isinstance(field, LineEdit) and field.native.hasFocus() and field.native.isModified()
            if not is_being_typed and field.value != values[key]:
                with field.changed.blocked():
                    field.value = values[key]
                if isinstance(field, LineEdit):
                    field.native.setCursorPosition(0)
            if field.native.font().bold() != (key in choices):
                field.native.setStyleSheet("font-weight: bold;" if key in choices else "")
            if switch := _switch_of(key):
                field.native.setEnabled(values[switch] and self.fields[switch].native.isEnabled())
            elif key.startswith("augment.") and key.endswith("_planes"):
                field.native.setEnabled(self._settings.automatic.ndim == 3)
        self.reset.block(None if choices.keys() & self.fields.keys() else "All of these are automatic already.")

    def _edited(self, key: str) -> None:
        field = self.fields[key]
        if isinstance(field, LineEdit):
            field.native.setModified(False)
        if field.value == self._effective_values()[key]:
            return
        try:
            self._context.choose(self._settings.choices | parse_choices({key: field.value}))
        except InputError as error:
            self._context.message.emit(str(error), True)
            self._show()

    def _reset(self) -> None:
        self._context.choose({key: v for key, v in self._settings.choices.items() if key not in self.fields})


class SliderField:
    """A slider from 0, beside its number and unit. It has the `value`, `changed` and `native` of magicgui's fields."""

    changed = Signal()

    def __init__(self, maximum: float, unit: str, tooltip: str) -> None:
        #: The number that is shown for a value of 1, and the notches of the slider for 1 of that.
        self._shown, self._notches = 100 if unit == "%" else 1, 10 if unit == "px" else 1
        self._value = 0.0
        self.slider = Slider(tooltip)
        self.slider.setMaximum(round(maximum * self._shown * self._notches))
        self.number = QDoubleSpinBox(decimals=1, maximum=maximum * self._shown, keyboardTracking=False)
        self.number.setSuffix(unit if unit == "°" else f" {unit}")
        self.number.setButtonSymbols(QAbstractSpinBox.ButtonSymbols.NoButtons)
        self.number.setFixedWidth(84)
        ignore_wheel(self.number)
        self.native = row(self.slider, self.number)
        self.slider.valueChanged.connect(lambda notch: self._edit(notch / self._notches))
        self.number.valueChanged.connect(self._edit)

    @property
    def value(self) -> float:
        return self._value

    @value.setter
    def value(self, value: float) -> None:
        self._value = value
        with QSignalBlocker(self.slider), QSignalBlocker(self.number):
            self.slider.setValue(round(value * self._shown * self._notches))
            self.number.setValue(value * self._shown)
        self.changed.emit()

    def _edit(self, shown: float) -> None:
        self.value = round(shown / self._shown, 6)


def _switch_of(key: str) -> str | None:
    """The setting that turns on the augmentation whose strength this is."""
    return key.removesuffix("_strength") if key.endswith("_strength") else None


def _lay_out(fields: dict[str, Any], explained: bool) -> QWidget:
    """A row for each field, except that a strength stands beside its switch."""
    rows: dict[QWidget, QWidget | None] = {}
    for key, field in fields.items():
        title = QLabel(str(FIELDS[key].title))
        title.setToolTip(field.native.toolTip())
        if isinstance(field, CheckBox):
            rows[field.native] = None
        elif switch := _switch_of(key):
            title.setFixedWidth(title.fontMetrics().horizontalAdvance("chance") + 12)
            rows[fields[switch].native] = row(title, field.native)
        elif unit_of(key) and not isinstance(field, SliderField):
            rows[title] = with_unit = row(field.native, QLabel(unit_of(key)))
            with_unit.layout().setStretchFactor(field.native, 1)
        elif isinstance(field, SliderField):
            rows[title] = None
            rows[field.native] = None
        else:
            rows[title] = field.native
        if explained:
            rows[help_text := Label(str(FIELDS[key].description))] = None
            help_text.setStyleSheet(_HELP_STYLE)
    return form(rows)


def _field(key: str) -> Any:
    declared = FIELDS[key]
    kind, title, tooltip = declared.annotation, declared.title or key, f"{declared.description} ({key})"
    limits = {name: getattr(rule, name) for rule in declared.metadata for name in ("ge", "le") if hasattr(rule, name)}
    field: Any
    if kind is bool:
        field = CheckBox(text=title)
    elif get_origin(kind) is Literal:
        field = ComboBox(label=title, choices=get_args(kind))
    elif kind is int:
        field = SpinBox(label=title, value=declared.default, min=limits["ge"], max=limits["le"])
        field.native.setKeyboardTracking(False)
    elif _switch_of(key) or unit_of(key) == "%":
        field = SliderField(limits["le"], unit_of(key), tooltip)
    else:
        field = LineEdit(label=title)
    set_tooltip(field.native, tooltip)
    field.native.setMinimumWidth(70)
    ignore_wheel(field.native)
    return field
