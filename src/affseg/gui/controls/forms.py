"""Forms made from the declarations of the settings."""

from typing import Any, Literal, get_args, get_origin

from magicgui.widgets import CheckBox, ComboBox, LineEdit, SpinBox
from qtpy.QtWidgets import QLabel, QWidget

from affseg.errors import InputError
from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, column, form, ignore_wheel, set_tooltip
from affseg.settings.choices import FIELDS, apply, format_value, parse_choices, value_of


class SettingsForm:
    """The settings of one section, or one setting. Editing an automatic value makes it the user's choice."""

    def __init__(self, context: Context, section: str) -> None:
        self._context = context
        self._settings = context.session.settings
        self.fields = {key: _field(key) for key in FIELDS if section in (key, key.partition(".")[0])}
        for key, field in self.fields.items():
            # Text counts once it is complete, not at every key.
            signal = field.native.editingFinished if isinstance(field, LineEdit) else field.changed
            signal.connect(lambda *_, key=key: self._edited(key))
        self.reset = Button("Back to automatic", "Forget what you changed here.", self._reset)
        self.widget: QWidget = column(_lay_out(self.fields), self.reset)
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
            if field.native.font().bold() != (key in choices):
                field.native.setStyleSheet("font-weight: bold;" if key in choices else "")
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


def _lay_out(fields: dict[str, Any]) -> QWidget:
    """A row for each field, except that a strength stands beside its switch."""
    rows: dict[QWidget, QWidget | None] = {}
    for key, field in fields.items():
        if isinstance(field, CheckBox):
            rows[field.native] = None
        elif (switch := key.removesuffix("_strength")) != key and switch in fields:
            rows[fields[switch].native] = field.native
        else:
            rows[title := QLabel(field.label)] = field.native
            title.setToolTip(field.native.toolTip())
    return form(rows)


def _field(key: str) -> Any:
    declared = FIELDS[key]
    kind, title = declared.annotation, declared.title or key
    field: Any
    if kind is bool:
        field = CheckBox(text=title)
    elif get_origin(kind) is Literal:
        field = ComboBox(label=title, choices=get_args(kind))
    elif kind is int:
        limits = {
            name: getattr(rule, name) for rule in declared.metadata for name in ("ge", "le") if hasattr(rule, name)
        }
        field = SpinBox(label=title, value=declared.default, min=limits["ge"], max=limits["le"])
        field.native.setKeyboardTracking(False)
    else:
        field = LineEdit(label=title)
    set_tooltip(field.native, f"{declared.description} ({key})")
    field.native.setMinimumWidth(70)
    ignore_wheel(field.native)
    return field
