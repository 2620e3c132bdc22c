"""The user's choices: a flat mapping such as `{"training.batch": 8}`, laid over the defaults."""

import ast
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from affseg.errors import InputError, did_you_mean
from affseg.settings.schema import Settings

Choices = dict[str, Any]

FIELDS: dict[str, FieldInfo] = {
    f"{section}.{name}": field
    for section in Settings.model_fields
    for name, field in type(getattr(Settings(), section)).model_fields.items()
}


def has_trait(key: str, trait: str) -> bool:
    """Whether a setting was declared `derived` or `fixed`."""
    traits = FIELDS[key].json_schema_extra
    return isinstance(traits, dict) and bool(traits[trait])


def value_of(settings: Settings, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(settings, section), name)


def apply(settings: Settings, choices: Mapping[str, Any]) -> Settings:
    """`settings` with the `choices` made. Each value is checked against its declaration."""
    values = settings.model_dump()
    for key, value in choices.items():
        section, name = _known(key).split(".")
        values[section][name] = value
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"][:2]))
        raise InputError(f"The setting {key} cannot be {choices[key]!r}. {fault['msg']}.") from None


def checked(choices: Mapping[str, Any]) -> Choices:
    """Choices with known keys and values of the declared types, from flat or nested ones, or from typed text."""
    flat = {_known(key): value for key, value in _flatten(choices)}
    settings = apply(Settings(), {key: _parse(key, value) for key, value in flat.items()})
    return {key: value_of(settings, key) for key in flat}


def watershed_choices(choices: Choices) -> Choices:
    """Those of the choices that a trained model can still take."""
    return {key: value for key, value in choices.items() if key.startswith("segment.") or key == "data.objects_fill"}


def read_file(path: Path) -> Choices:
    """The choices in a TOML file."""
    try:
        return checked(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(
            f"The settings file {path} cannot be read: {error}. It should be TOML in UTF-8, "
            "with lines such as: training.batch = 8"
        ) from None


def format_value(value: Any) -> str:
    """A value as the user would type it."""
    if isinstance(value, tuple):
        return ", ".join(f"({format_value(v)})" if isinstance(v, tuple) else format_value(v) for v in value)
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def _known(key: str) -> str:
    key = key.strip().lower()
    if key in FIELDS:
        return key
    same_name = [known for known in FIELDS if known.endswith("." + key.rpartition(".")[2])]
    hint = f" Did you mean '{same_name[0]}'?" if same_name else did_you_mean(key, FIELDS)
    raise InputError(f"There is no setting '{key}'.{hint or ' The settings reference lists them all.'}")


def _flatten(choices: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in choices.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _parse(key: str, value: Any) -> Any:
    """Lists may be typed as `8, 96, 96`, `8x96x96` or `(2, 2), (2, 2)`. Pydantic reads all other text."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if get_origin(FIELDS[key].annotation) is not tuple:
        return text
    try:
        parsed = ast.literal_eval(re.sub(r"(?<=\d)\s*x\s*(?=\d)", ",", text) or "()")
    except (ValueError, SyntaxError):
        raise InputError(
            f"The setting {key} cannot be {value!r}. Write it like this: {format_value(FIELDS[key].default)}"
        ) from None
    wants_lists = isinstance(FIELDS[key].default[0], tuple)
    is_one_list = isinstance(parsed, tuple | list) and parsed and isinstance(parsed[0], int)
    return (parsed,) if wants_lists and is_one_list else parsed
