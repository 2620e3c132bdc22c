"""The user's choices: a flat mapping such as `{"training.batch": 8}`, laid over the defaults."""

import ast
import itertools
import json
import math
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

from charset_normalizer import from_bytes
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from affseg.errors import InputError, did_you_mean
from affseg.settings.schema import Settings

Choices = dict[str, Any]

#: The key of the merge-or-split slider.
THRESHOLD = "segment.threshold"

FIELDS: dict[str, FieldInfo] = {
    f"{section}.{name}": field
    for section, defaults in Settings()
    if defaults is not None
    for name, field in type(defaults).model_fields.items()
}

#: Only comments and punctuation are not ASCII. cp1256 has the punctuation of cp1252, and a letter for every byte.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "cp1256"]
#: What word processors and web pages put in place of quotes, spaces and minus signs.
_TYPOGRAPHY = str.maketrans("\u201c\u201d\u201e\u2018\u2019\u00a0\u2212\u2013", '"""\'\' --', "\ufeff\u200b")


def has_trait(key: str, trait: str) -> bool:
    """Whether a setting was declared `derived` or `fixed`."""
    traits = FIELDS[key].json_schema_extra
    return isinstance(traits, dict) and bool(traits[trait])


def unit_of(key: str) -> str:
    """The unit in which forms show a setting. One in "%" is a share, of which 1 is shown as 100."""
    traits = FIELDS[key].json_schema_extra
    return str(traits["unit"]) if isinstance(traits, dict) else ""


def title_of(key: str) -> str:
    """The title of a setting on its own, such as "Rotate, up to" for a strength."""
    switch = key.removesuffix("_strength")
    return f"{FIELDS[switch].title}, {FIELDS[key].title}" if switch != key else str(FIELDS[key].title)


def value_of(settings: Settings, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(settings, section), name)


def apply(settings: Settings, choices: Mapping[str, Any]) -> Settings:
    """A copy of `settings` with the `choices` made. Each value is checked against its declaration."""
    values = settings.model_dump()
    for key, value in choices.items():
        section, name = _canonical_key(key).split(".")
        values[section][name] = value
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, detail["loc"][:2]))
        section, name = key.split(".")
        value, kind = values[section][name], FIELDS[key].annotation
        words = ("true", "false") if kind is bool else [word for word in get_args(kind) if isinstance(word, str)]
        hint = did_you_mean(str(value), words)
        raise InputError(f"The setting {key} cannot be {value!r}. {detail['msg']}.{hint}") from None


def parse_choices(choices: Mapping[str, Any]) -> Choices:
    """Flatten and validate `choices`: their keys become canonical, and typed text becomes values."""
    flat: Choices = {}
    for key, value in _flatten(choices):
        if key in flat:
            raise InputError(f"The setting {key} is given twice, in different spellings. Keep one.")
        flat[key] = value
    settings = apply(Settings(), {key: _parse_value(key, value) for key, value in flat.items()})
    return {key: value_of(settings, key) for key in flat}


def watershed_choices(choices: Choices) -> Choices:
    """The choices that only affect the watershed, and so also apply to a trained model."""
    return {key: value for key, value in choices.items() if key.startswith("segment.") or key == "data.objects_fill"}


def affects_learning(key: str) -> bool:
    """Whether a setting changes the weights that training arrives at."""
    is_in_section = key.startswith(("data.", "network.", "targets.", "augment.", "training."))
    return is_in_section and key not in ("data.objects_fill", "training.keep_checkpoints", "training.mixed_precision")


def changed_choices(trained: Settings, choices: Choices) -> Choices:
    """The choices by which a network that was `trained` so would learn in another way."""
    return {key: value for key, value in choices.items() if affects_learning(key) and value != value_of(trained, key)}


def fixed_changes(trained: Settings, choices: Choices) -> Choices:
    """The `changed_choices` that only a new network can take."""
    return {key: value for key, value in changed_choices(trained, choices).items() if has_trait(key, "fixed")}


def check_watershed_only(choices: Choices) -> None:
    """Refuse the choices that a finished model cannot take."""
    if refused := sorted(choices.keys() - watershed_choices(choices).keys()):
        raise InputError(
            f"The setting {refused[0]} has an effect only on training. "
            "A finished model takes data.objects_fill and the settings that start with 'segment.'"
        )


def read_settings_file(path: Path) -> Choices:
    """The choices in a TOML file, whichever editor saved it."""
    try:
        content = path.expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"The settings file {path} cannot be read: {error.strerror}. Check the path.") from None
    # Statistics mislead on so little text. With a sample of one byte and no threshold, the first encoding to fit wins.
    text = from_bytes(
        content, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    lines = str(text).translate(_TYPOGRAPHY).splitlines()
    try:
        # No key or value depends on its case, and TOML itself refuses `True`.
        return parse_choices(tomllib.loads("\n".join(lines).lower() + "\n"))
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = f": {lines[int(number[1]) - 1].strip()[:80]}" if number else ""
        raise InputError(
            f"The settings file {path} is not TOML. {error}{line}. Write lines such as training.batch = 8, "
            "with words in quotes, lists in square brackets, and a point in decimals."
        ) from None


def settings_file_text(choices: Choices, automatic: Settings) -> str:
    """A TOML file with the `choices`. Every other setting is there as a comment, with its `automatic` value."""
    lines = [
        "# Settings for: affseg train PROJECT --settings FILE",
        "# Those that are commented out follow from the data.",
    ]
    for section, keys in itertools.groupby(FIELDS, lambda key: key.partition(".")[0]):
        lines += ["", f"[{section}]"]
        for key in keys:
            # For numbers, words, booleans and lists of those, JSON is TOML.
            line = f"{key.partition('.')[2]} = {json.dumps(choices.get(key, value_of(automatic, key)))}"
            lines.append(line if key in choices else f"# {line}")
    return "\n".join(lines) + "\n"


def format_value(value: Any) -> str:
    """A value as the user would type it."""
    if isinstance(value, tuple):
        return ", ".join(f"({format_value(v)})" if isinstance(v, tuple) else format_value(v) for v in value)
    return f"{value:.10g}" if isinstance(value, float) else str(value).lower()


def describe_value(key: str, value: Any) -> str:
    """A value as forms show it, with its unit."""
    if isinstance(value, bool):
        return "on" if value else "off"
    unit = unit_of(key)
    return f"{100 * value:g}%" if unit == "%" else f"{format_value(value)}{'' if unit == '°' else ' '}{unit}".strip()


def _canonical_key(key: str) -> str:
    key = re.sub(r"[-\s]+", "_", key.strip().lower())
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
            yield _canonical_key(prefix + key), value


def _parse_value(key: str, value: Any) -> Any:
    """Lists may be typed as `8, 96, 96`, `8x96x96` or `(2, 2), (2, 2)`. Pydantic reads all other text."""
    field = FIELDS[key]
    unusable = InputError(f"The setting {key} cannot be {value!r}. Write it like this: {format_value(field.default)}")
    if isinstance(value, bool) and field.annotation is not bool:
        raise unusable
    parsed = value.strip().lower() if isinstance(value, str) else value
    if get_origin(field.annotation) is not tuple:
        return parsed
    if isinstance(parsed, str):
        try:
            parsed = ast.literal_eval(re.sub(r"(?<=\d)(\s*x\s*|\s+)(?=-?\d)", ",", parsed) or "()")
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise unusable from None
    if not isinstance(parsed, tuple | list):
        raise unusable
    wants_lists = any(isinstance(entry, tuple) for entry in field.default)
    return (parsed,) if wants_lists and parsed and isinstance(parsed[0], int) else parsed
