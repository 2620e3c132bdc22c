"""Axes as a string of letters in array order: `s` for samples, `c` for channels, and `z`, `y`, `x`."""

import itertools
from collections.abc import Sequence

from affseg.errors import InputError
from affseg.geometry import NANOMETERS, UNIT_SYMBOLS, Shape, format_shape

_MAX_GUESSED_CHANNELS = 4
_POSITIONS = ("p", "pos", "position", "scene", "series", "site", "well", "field", "fov", "tile", "view")
_NAMES = {
    "s": ("s", "sample", "t", "time", "timepoint", "frame", "b", "batch", *_POSITIONS),
    "c": ("c", "ch", "channel", "color", "colour", "rgb", "band"),
    "z": ("z", "depth", "plane", "slice", "section"),
    "y": ("y", "row", "height"),
    "x": ("x", "col", "column", "width"),
}
_LETTERS = {name + plural: letter for letter, names in _NAMES.items() for name in names for plural in ("", "s")}
_UNITS = {symbol.lower(): unit for unit, symbol in UNIT_SYMBOLS.items()} | {unit: unit for unit in NANOMETERS}
# With the other mu, as ImageJ escapes either, and as UTF-8 reads in Latin-1.
_UNITS |= dict.fromkeys(("um", "\N{GREEK SMALL LETTER MU}m", "micron", "\\u00b5m", "\\u03bcm", "\xe2µm"), "micrometer")
_UNITS |= {"\\u00c5": "angstrom"}


def partial_axes(names: Sequence[str | None], types: Sequence[str | None] = ()) -> str | None:
    """Axis letters for a file's axis names and OME axis types, with "?" for each that is unknown."""
    letters = [_letter(str(name), str(kind)) for name, kind in itertools.zip_longest(names, types[: len(names)])]
    if all(letter in "sc?" for letter in letters) and ("space" in types or any(str(n).endswith("^") for n in names)):
        spatial = [place for place, letter in enumerate(letters) if letter == "?"]
        for place, letter in zip(reversed(spatial), "xyz", strict=False):
            letters[place] = letter
    return "".join(letters) or None


def axes_from_names(names: Sequence[str | None]) -> str | None:
    """Axis letters for axis names; None unless all are known."""
    letters = partial_axes(names)
    return letters if letters and is_complete(letters) else None


def parse_axes(text: str, shape: Shape, name: str) -> str:
    """Validate the axes that a user typed, such as `czyx`."""
    axes = text.lower().replace("t", "s").replace(",", "").replace(" ", "")
    if not is_complete(axes) or len(axes) != len(shape):
        raise InputError(
            f"The axes '{text}' do not fit {name}, whose shape is {format_shape(shape)}. Give one letter for each "
            "axis: y and x, and any of z (planes), c (channels) and s or t (separate pictures)."
        )
    return axes


def guess_axes(shape: Shape, name: str, *, labels: bool, spatial: int | None = None, known: str | None = None) -> str:
    """The likeliest axes of an array that does not name them all.

    `spatial` is the number of spatial axes, and `known` the letters with "?" for unnamed axes, if the file has them.
    """
    if not 2 <= len(shape) <= 5:
        raise InputError(f"{name} has {len(shape)} axes, and an image has 2 to 5. Choose another array.")
    if known and any(known.count(letter) > 1 for letter in "sczyx"):
        raise InputError(f"{name} has two axes of one kind ({known}). Set the axes, or save a part of it.")
    axes = _guess_from_shape(shape, labels, spatial)
    long = [place for place, n in enumerate(shape) if n > 1]
    if 2 <= len(long) < len(shape) and min(shape[axes.index(axis)] for axis in "yx") <= _MAX_GUESSED_CHANNELS:
        # Axes of length 1 have pushed y or x out of place, so the guess is made without them.
        letters = dict(zip(long, _guess_from_shape(tuple(shape[n] for n in long), labels, spatial), strict=True))
        spare = (letter for letter in "csz" if letter not in letters.values())
        axes = "".join(letters.get(place) or next(spare) for place in range(len(shape)))
    if known is None or all(letter in ("?", guess) for letter, guess in zip(known, axes, strict=True)):
        return axes
    return _fill_in(known, shape, name, labels)


def _fill_in(known: str, shape: Shape, name: str, labels: bool) -> str:
    letters = list(known)
    for place in (place for place in reversed(range(len(shape))) if known[place] == "?"):
        is_few = shape[place] <= (1 if labels else _MAX_GUESSED_CHANNELS)
        letters[place] = next(letter for letter in ("xyczs" if is_few else "xyzsc") if letter not in letters)
    if not is_complete("".join(letters)):
        raise InputError(f"{name} has the axes {known}, and an image needs y and x. Set the axes, or choose another.")
    return "".join(letters)


def _guess_from_shape(shape: Shape, labels: bool, spatial: int | None) -> str:
    if len(shape) > 2 and shape[-1] <= _MAX_GUESSED_CHANNELS < shape[-2] and not spatial == len(shape) == 3:
        return "syxc" if len(shape) == 4 and spatial == 2 else "szyxc"[-len(shape) :]
    if spatial in (2, 3) and len(shape) == spatial:
        return "zyx"[-spatial:]
    few = [n <= (1 if labels else _MAX_GUESSED_CHANNELS) for n in shape]
    if len(shape) == 5:
        return "sczyx"
    if len(shape) == 4:
        if spatial == 2:
            return "scyx"
        if few[0]:
            return "czyx"
        return "zcyx" if few[1] else "szyx"
    if len(shape) == 3 and not few[0]:
        if spatial != 2:
            return "zyx"
        return "syx" if labels or shape[0] > 2 * _MAX_GUESSED_CHANNELS else "cyx"
    return "cyx"[-len(shape) :]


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


def parse_unit(text: object) -> str | None:
    """The OME name of a unit of length, however it is spelled; None for anything else, such as pixels."""
    word = str(text).strip().lower().replace("metre", "meter")
    return _UNITS.get(word) or _UNITS.get(word.removesuffix("s")) if len(word) > 2 else _UNITS.get(word)


def _letter(name: str, kind: str) -> str:
    # funlib marks any axis that is not spatial with a caret, and calls even its samples a channel.
    letter = _LETTERS.get(name.lower().rstrip("^"), "?")
    if letter == "s" or kind == "time":
        return "s"
    return "c" if kind == "channel" or name.endswith("^") else letter


def is_complete(axes: str) -> bool:
    """Whether `axes` name every axis of an image, each once."""
    return {"y", "x"} <= set(axes) <= set("sczyx") and len(set(axes)) == len(axes)
