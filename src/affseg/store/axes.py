"""Axes as a string of letters in array order: `s` for samples, `c` for channels, and `z`, `y`, `x`."""

import itertools
from collections.abc import Sequence

from affseg.errors import InputError
from affseg.geometry import NANOMETERS, UNIT_SYMBOLS, Shape, format_shape

_MOST_GUESSED_CHANNELS = 4
_LETTERS = {"z": "z", "y": "y", "x": "x"} | dict.fromkeys(("c", "ch", "channel", "channels"), "c")
_LETTERS |= dict.fromkeys(("s", "sample", "samples", "t", "time", "b", "batch"), "s")
_UNITS = {symbol.lower(): unit for unit, symbol in UNIT_SYMBOLS.items()} | {unit: unit for unit in NANOMETERS}
_UNITS |= dict.fromkeys(("um", "\N{GREEK SMALL LETTER MU}m", "micron", "\\u00b5m"), "micrometer")


def letters_of(names: Sequence[str | None]) -> str | None:
    """The axes that a file's axis names stand for, or None if they do not say."""
    letters = ""
    for name in map(str, names):
        # funlib marks any axis that is not spatial with a caret.
        letters += _LETTERS.get(name.lower().rstrip("^"), "c" if name.endswith("^") else "?")
    return letters if _is_valid(letters) else None


def parse_axes(text: str, shape: Shape, name: str) -> str:
    """The axes that a user typed, such as `czyx`."""
    axes = text.lower().replace("t", "s").replace(",", "").replace(" ", "")
    if not _is_valid(axes) or len(axes) != len(shape):
        raise InputError(
            f"The axes '{text}' do not fit {name}, whose shape is {format_shape(shape)}. Give one letter for each "
            "axis: y and x, and any of z (planes), c (channels) and s or t (separate pictures)."
        )
    return axes


def guess_axes(shape: Shape, name: str, *, labels: bool, spatial: int | None = None) -> str:
    """The likeliest axes of an array that does not name them. `spatial` is their number, where the file tells."""
    if not 2 <= len(shape) <= 5:
        raise InputError(f"{name} has {len(shape)} axes, and an image has 2 to 5. Choose another array.")
    free = _guess_from_shape(shape, labels)
    if spatial not in (2, 3) or not 0 <= len(shape) - spatial <= 2 or spatial == 2 + ("z" in free):
        return free
    leading = ("", "s" if labels or shape[0] > 2 * _MOST_GUESSED_CHANNELS else "c", "sc")[len(shape) - spatial]
    return leading + "zyx"[-spatial:]


def _guess_from_shape(shape: Shape, labels: bool) -> str:
    if len(shape) == 5:
        return "szyxc" if shape[-1] <= _MOST_GUESSED_CHANNELS < shape[1] else "sczyx"
    few = [n <= (1 if labels else _MOST_GUESSED_CHANNELS) for n in shape]
    if len(shape) > 2 and shape[-1] <= _MOST_GUESSED_CHANNELS < shape[-2]:
        return "zyxc"[-len(shape) :]
    if len(shape) == 4:
        return "czyx" if few[0] else "zcyx" if few[1] else "szyx"
    return "yx" if len(shape) == 2 else "cyx" if few[0] else "zyx"


def other_axes(axes: str, shape: Shape) -> dict[str, str]:
    """The readings of an array, other than `axes`, that are likely enough to offer, each with its meaning."""
    words = {"s": "separate pictures", "c": "channels", "z": "planes"}
    others = [place for place, axis in enumerate(axes) if axis not in "yx"]
    readings = {}
    for letters in itertools.permutations("zcs", len(others)):
        chosen = dict(zip(others, letters, strict=True))
        sizes = [f"{shape[place]} {words[letter]}" for place, letter in chosen.items()]
        readings["".join(chosen.get(place, axis) for place, axis in enumerate(axes))] = " of ".join(sizes)
    return {reading: meaning for reading, meaning in readings.items() if reading != axes}


def unit_of(text: object) -> str | None:
    """The OME name of a unit of length, however it is spelled; None for anything else, such as pixels."""
    word = str(text).strip().lower().replace("metre", "meter")
    return _UNITS.get(word) or _UNITS.get(word.removesuffix("s")) if len(word) > 2 else _UNITS.get(word)


def _is_valid(axes: str) -> bool:
    return {"y", "x"} <= set(axes) <= set("sczyx") and len(set(axes)) == len(axes)
