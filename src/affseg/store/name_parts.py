"""Splitting the names of an experiment's files into parts, and guessing which are channels, planes, times or wells.

A part counts as an axis only where little else can be meant. `slice1` and `slice2` are as often two sections of a brain
as two planes, so they stay two pictures, and are listed as unsure.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from affseg.store.formats.folders import LASER_LINES


class Role(StrEnum):
    """What a part of the names says. A part that gives the condition also tells pictures apart."""

    CHANNEL = "channel"
    PLANE = "plane"
    TIME = "time"
    CONDITION = "condition"
    PICTURE = "picture"


#: The roles of the parts in which the files of one picture differ, with the letters of their axes.
AXES = {Role.TIME: "s", Role.PLANE: "z", Role.CHANNEL: "c"}
#: The key of a part that marks an overlay of channels, or a projection of planes.
MERGED = "merged"

_WELL = r"[A-P]\d\d?"
#: Each named group is a part, whose value is in the group NAME_value if there is one.
_INSTRUMENTS = [
    re.compile(pattern)
    for pattern in (
        # Opera Phenix and Operetta: r02c03f01p01-ch1sk1fk1fl1
        r"^(?P<well>r\d\dc\d\d)(?P<field>f\d+)(?P<plane>p\d+)-(?P<channel>ch\d+)(?P<time>(?:sk|t)\d+(?:fk1fl1)?)?",
        # CellVoyager: plate_D08_T0001F001L01A01Z01C01; and the CQ1: W0014F0001T0001Z001C1
        rf"_(?P<well>{_WELL})_(?P<time>T\d+)(?P<field>F\d+)L\d+(?P<action>A\d+)(?P<plane>Z\d+)(?P<channel>C\d+)$",
        r"^(?P<well>W\d{4})(?P<field>F\d+)(?P<time>T\d+)(?P<plane>Z\d+)(?P<channel>C\d+)$",
        # IN Cell: B - 02(fld 1 wv DAPI - DAPI z 03 time 2 - 500 ms)
        r"(?P<well>[A-P] - \d+)\((?P<field>fld \d+)? ?(?P<stain>wv (?P<stain_value>.+?))?"
        r" ?(?P<plane>z \d+)? ?(?P<time>time \d+(?: - \d+ ms)?)?\)$",
        # Cytation: B2_02_1_3Z0_DAPI_001
        rf"^(?P<well>{_WELL})_-?\d+_(?P<channel>\d+)_(?P<field>\d+)(?P<plane>Z\d+)?_(?P<stain>[^_]+)_(?P<time>\d{{3}})$",
        # EVOS: scan_Plate_R_p00_z01_0_B02f00d0; and Cellomics: plate_B02f00d0
        rf"(?:_(?P<time>p\d+)(?:_(?P<plane>z\d+))?_\d+)?_(?P<well>{_WELL})(?P<field>f\d+)(?P<channel>d\d)$",
        # ScanR: B2--W00014--P00001--Z00000--T00000--DAPI
        rf"^(?P<well>{_WELL})--W\d+--(?P<field>P\d+)--(?P<plane>Z\d+)--(?P<time>T\d+)--(?P<stain>.+)$",
        # Incucyte: VID12_B2_1_00d04h00m, or with the date
        rf"(?:^|_)(?P<well>{_WELL})_(?P<field>\d+)_(?P<time>(?P<time_value>(?:\d+y\d+m)?\d+d_?\d+h\d+m))$",
        # Micro-Manager 1.4: img_000000000_DAPI_000
        r"^img_(?P<time>\d{9})_(?P<stain>.*)_(?P<plane>\d{3})$",
        # ImageXpress: plate_B02_s1_w1
        r"(?:^|_)(?P<well>[A-P]\d\d)(?:_(?P<field>s\d+))?_(?P<channel>w\d)$",
        # MetaMorph: cells_w1DAPI_s1_t1
        r"_(?P<stain>w(?P<stain_value>\d[- ]?[A-Za-z][^_]*))(?:_(?P<field>s\d+))?(?:_(?P<time>t\d+))?$",
    )
]
_SURE_ROLES = {
    **dict.fromkeys(("channel", "action", "stain", "ch#", "chan#", "channel#", "wave#", "wavelength#"), Role.CHANNEL),
    **dict.fromkeys(("plane", "z#", "zs#", "plane#", "zstep#"), Role.PLANE),
    **dict.fromkeys(("time", "time#", "timepoint#"), Role.TIME),
}
#: These may also count treatments, cells, weeks or sections.
_UNSURE_COUNTERS = ("t#", "tp#", "c#", "w#", "slice#", "section#", "frame#")
_COUNTER_WORDS = "|".join(key[:-1] for key in (*_SURE_ROLES, *_UNSURE_COUNTERS) if key.endswith("#"))
#: One or more words with their numbers, such as z01, or s1t2z3c1 from ZEN.
_COUNTERS = re.compile(rf"(?<![^\W_])(?:(?:{_COUNTER_WORDS}|xy|[bfhmpsvxy])\d+)+(?![^\W_])", re.IGNORECASE)
_COUNTERSTAINS = r"dapi|hoechst(?: ?\d{5})?|draq ?5"
_PROTEINS = r"e?[cgyrb]fp|mcherry|tdtomato|mscarlet|mneongreen|venus"
_DYES = (
    rf"{_COUNTERSTAINS}|{_PROTEINS}|fitc|tritc|cy ?\d(?:\.5)?|(?:tx|texas|far)[ -]?red"
    r"|phalloidin|bf|bright[ -]?field|dic|phase(?: contrast)?|trans|red|green|blue|nuc|nuclei|nucleus|dna|membrane"
    r"|(?:af|alexa(?: ?fluor)?) ?\d{3}|cyto|cytoplasm|actin|tubulin"
)
_STAIN = re.compile(rf"{_DYES}|(?:{'|'.join(map(str, LASER_LINES))})(?:nm)?", re.IGNORECASE)
_NOT_A_STAIN = re.compile(r"\d+|(ctrl|control|wt|ko|neg|pos|no|un|mock|dmso).*", re.IGNORECASE)
_OVERLAY = re.compile(r"(?<![^\W_])(?:overlay|merged?|composite|c\d(?:\+\d)+|c[01]-\d$)(?![^\W_])", re.IGNORECASE)
_WORD = re.compile(rf"(?:{_DYES})(?![^\W_])|[^\W_]*?\d(?=(?:{_DYES})(?![^\W_]))|[^\W_]+", re.IGNORECASE)
_POSITION_FOLDER = re.compile(r"(\d+-)?(pos|position|site|field|fov|xy)[\d_ -]+|images|default", re.IGNORECASE)
_PLATE_FOLDER = re.compile(r"plate|measurement|^\d{4,}$", re.IGNORECASE)
_CUT = re.compile(r"[_ .-]*\0(?:[_ .-]*\0)*(?=[_ .)/-]|$)|\0")
_MAX_CHANNELS = 8


@dataclass(frozen=True)
class Part:
    """The characters `start` to `stop` of a name. Parts of different names that mean the same have the same `key`."""

    key: str
    value: str
    start: int
    stop: int


@dataclass(frozen=True)
class Name:
    """A file's path below the experiment's folder, with forward slashes and without its suffix."""

    text: str
    parts: tuple[Part, ...]

    def without(self, keys: Collection[str]) -> str:
        """The text without these parts, and without the separators that they leave behind."""
        text = self.text
        for part in self.parts:
            if part.key in keys:
                text = text[: part.start] + "\0" * (part.stop - part.start) + text[part.stop :]
        if text == self.text:
            return text
        return "/".join(piece.strip("_ .-") for piece in _CUT.sub("", text).split("/"))

    def value(self, key: str) -> str | None:
        return next((part.value for part in self.parts if part.key == key), None)


@dataclass(frozen=True)
class Guess:
    """Names in parts, and the role of each key. The `unsure` keys tell pictures apart, but look as if they may not."""

    names: list[Name]
    roles: dict[str, Role]
    unsure: frozenset[str]


def guess_roles(texts: Sequence[str]) -> Guess:
    """Split the names of all the files of an experiment, and say what each part of them stands for."""
    names = _with_wells([_split(text) for text in texts])
    roles = dict(_SURE_ROLES)
    # DAPI is surer than c1, which is surer than GFP.
    names = _with_stains(names, roles, needs_counterstain=True)
    unsure = set()
    for key in (key for key in _keys(names) if key in _UNSURE_COUNTERS):
        sets = _value_sets(names, key, roles)
        role = _counter_role(names, key, sets)
        if role and not (role is Role.CHANNEL and _is_beside_channels(names, key, roles)):
            roles[key] = role
        elif max(map(len, sets)) > 1:
            unsure.add(key)
    names = _with_stains(names, roles, needs_counterstain=False)
    for key in _keys_with_stains(names):
        if key.startswith("word") and any(map(_has_a_dye_among_others, _value_sets(names, key, roles))):
            unsure.add(key)
    roles |= dict.fromkeys(_condition_keys(names, roles), Role.CONDITION)
    return Guess(names, {key: roles.get(key, Role.PICTURE) for key in _keys(names)}, frozenset(unsure))


def channel_name(part: Part) -> str:
    """What a part calls its channel. Empty if it only numbers it."""
    if part.value.isdecimal() and int(part.value) not in LASER_LINES:
        return ""
    return re.sub(r"^\d[- ]?(?=[A-Za-z])", "", part.value)


def _split(text: str) -> Name:
    *folders, stem = text.split("/")
    parts, start = [], 0
    for depth, folder in enumerate(folders, 1):
        key, value = _folder_key(folder, depth)
        parts.append(Part(key, value, start, start + len(folder)))
        start += len(folder) + 1
    parts += [replace(part, start=part.start + start, stop=part.stop + start) for part in _parts_of_stem(stem)]
    return Name(text, tuple(sorted(parts, key=lambda part: part.start)))


def _folder_key(folder: str, depth: int) -> tuple[str, str]:
    # ImageXpress has a folder for each time and plane, and puts projections in that of plane 0.
    if folder == "ZStep_0":
        return MERGED, folder
    if counted := re.fullmatch(r"(TimePoint|ZStep)_(\d+)", folder):
        return f"{counted[1].lower()}#", str(int(counted[2]))
    return "position folder" if _POSITION_FOLDER.fullmatch(folder) else f"folder {depth}", folder


def _parts_of_stem(stem: str) -> list[Part]:
    parts = []
    if known := next(filter(None, (pattern.search(stem) for pattern in _INSTRUMENTS)), None):
        parts = list(_instrument_parts(known))
        stem = _blanked(stem, *known.span())
    for overlay in _OVERLAY.finditer(stem):
        parts.append(Part(MERGED, overlay[0], *overlay.span()))
        stem = _blanked(stem, *overlay.span())
    for run in _COUNTERS.finditer(stem):
        # Whether C03 is a well or a channel shows only beside the other names.
        if not re.fullmatch(_WELL, run[0]):
            for counter in re.compile(r"(\D+)(\d+)").finditer(stem, *run.span()):
                parts.append(Part(f"{counter[1].lower()}#", str(int(counter[2])), *counter.span()))
            stem = _blanked(stem, *run.span())
    # In c1_image_c2, only the last can be the channel.
    for number, part in enumerate(parts):
        if part.key.endswith("#") and any(later.key == part.key for later in parts[number + 1 :]):
            parts[number] = replace(part, key=f"{part.key} {number + 1}")
    words = list(_WORD.finditer(stem))
    for number, word in enumerate(words):
        # Names grow in the middle, as from DMSO_1_DAPI to drug_10uM_1_DAPI.
        key = f"word {len(words) - number} from the end" if number else "word 1"
        parts.append(Part(key, word[0], *word.span()))
    return parts


def _instrument_parts(match: re.Match[str]) -> Iterator[Part]:
    groups = {key: text for key, text in match.groupdict().items() if text}
    for key, text in groups.items():
        if key == "well":
            yield Part(key, _well_name(text), *match.span(key))
        elif key == "stain" or f"{key}_value" in groups:
            yield Part(key, groups.get(f"{key}_value", text), *match.span(key))
        elif not key.endswith("_value"):
            yield Part(key, str(int(re.findall(r"\d+", text)[0])), *match.span(key))


def _well_name(text: str) -> str:
    """Such as B03, for B3, B - 03 and r02c03."""
    numbers = [int(number) for number in re.findall(r"\d+", text)]
    row = chr(ord("A") + numbers[0] - 1) if len(numbers) == 2 else text[0]
    return f"{row}{numbers[-1]:02}" if row.isupper() else text


def _blanked(text: str, start: int, stop: int) -> str:
    return text[:start] + "_" * (stop - start) + text[stop:]


def _keys(names: Sequence[Name]) -> list[str]:
    return list(dict.fromkeys(part.key for name in names for part in name.parts))


def _values(names: Sequence[Name], key: str) -> set[str]:
    return {part.value for name in names for part in name.parts if part.key == key}


def _value_sets(names: Sequence[Name], key: str, axes: Collection[str]) -> list[frozenset[str]]:
    """The values of `key` in each of the pictures that there would be if it were an axis, beside the keys `axes`."""
    sets, cut = defaultdict(set), {key, *axes}
    for name in names:
        if (value := name.value(key)) is not None:
            sets[name.without(cut)].add(value)
    return [frozenset(values) for values in sets.values()]


def _rekeyed(
    names: Sequence[Name], old: str, new: str, fits: Callable[[str], object], value: Callable[[str], str] = str
) -> list[Name]:
    def rekey(part: Part) -> Part:
        return Part(new, value(part.value), part.start, part.stop) if part.key == old and fits(part.value) else part

    return [Name(name.text, tuple(map(rekey, name.parts))) for name in names]


def _with_wells(names: list[Name]) -> list[Name]:
    """Settle whether words such as B02 and C1 are wells, channels or neither."""
    is_well = re.compile(_WELL).fullmatch
    for key in (key for key in _keys(names) if key.startswith("word")):
        wells = set(filter(is_well, _values(names, key)))
        rows, columns = {well[0] for well in wells}, {int(well[1:]) for well in wells}
        is_padded = all(len(well) == 3 for well in wells)
        has_other_axes = key == "word 1 from the end" and bool({"z#", "t#"} & set(_keys(names)))
        if rows == {"C"} and "c#" in _keys(names):
            continue
        if rows == {"C"} and (not is_padded or 0 in columns or has_other_axes or "well" in _keys(names)):
            names = _rekeyed(names, key, "c#", is_well, lambda text: str(int(text[1:])))
        # F, M and P alone more often count fields, mice and positions.
        elif (len(rows) > 1 or (is_padded and rows - set("FMP"))) and columns <= set(range(1, 25)):
            names = _rekeyed(names, key, "well", is_well, _well_name)
    return names


def _counter_role(names: Sequence[Name], key: str, sets: Sequence[frozenset[str]]) -> Role | None:
    """The role of a counter such as t1 or c1, if its numbers run as those of times or of channels do."""
    name, part = next((name, part) for name in names for part in name.parts if part.key == key)
    text = name.text[part.start : part.stop]
    is_all_there_is = name.text.rpartition("/")[2] == text
    if key in ("t#", "tp#"):
        numbers = sorted(map(int, frozenset().union(*sets)))
        may_be_treatment = len(text) == 2 and (text[0] == "T" or is_all_there_is)
        return Role.TIME if _is_a_run(numbers) and not may_be_treatment else None
    if key not in ("c#", "w#") or is_all_there_is:
        return None
    usual, count = Counter(sets).most_common(1)[0]
    numbers = sorted(map(int, usual))
    highest = max(int(value) for values in sets for value in values)
    is_alike = 2 * count > len(sets) and all(values <= usual for values in sets)
    is_few = highest <= _MAX_CHANNELS or set(numbers) <= LASER_LINES
    # In a_c1_DAPI and a_c2_GFP, no two names differ in the number alone.
    never_differs = max(map(len, sets)) == 1
    return Role.CHANNEL if is_few and (never_differs or (is_alike and (_is_a_run(numbers) or count > 1))) else None


def _is_a_run(numbers: Sequence[int]) -> bool:
    """Whether sorted `numbers` count up from 0 or 1."""
    return numbers[0] <= 1 and numbers[-1] - numbers[0] == len(numbers) - 1


def _is_beside_channels(names: Sequence[Name], key: str, roles: Mapping[str, Role]) -> bool:
    """Whether the names that have `key` count their channels in another part already."""
    own = [name for name in names if name.value(key) is not None]
    return any(len(_values(own, other)) > 1 for other in _keys(own) if roles.get(other) is Role.CHANNEL)


def _has_channels(names: Sequence[Name], roles: Mapping[str, Role]) -> bool:
    """Whether some names differ only in the parts that are channels so far."""
    keys = {key for key, role in roles.items() if role is Role.CHANNEL}
    texts = {name.text: name for name in names if any(part.key in keys for part in name.parts)}
    return len({name.without(keys) for name in texts.values()}) < len(texts)


def _keys_with_stains(names: Sequence[Name]) -> list[str]:
    keys = (key for key in _keys(names) if key.startswith(("word", "folder")))
    return [key for key in keys if any(_STAIN.fullmatch(v) or _is_channel_folder(v) for v in _values(names, key))]


def _with_stains(names: list[Name], roles: Mapping[str, Role], *, needs_counterstain: bool) -> list[Name]:
    """Give the key `stain` to the words, or the folders, that are the names of channels."""
    for key in _keys_with_stains(names):
        # Beside channels, a word that has each of them is a construct or a treatment.
        if _has_channels(names, roles):
            break
        sets = Counter(_value_sets(names, key, roles))
        likely = (values for values, count in sets.items() if _are_stains(values, key, count))
        stains = frozenset().union(
            *(values for values in likely if _has_counterstain(values) or not needs_counterstain)
        )
        names = _rekeyed(names, key, "stain", stains.__contains__)
    return names


def _has_counterstain(values: frozenset[str]) -> bool:
    return any(re.fullmatch(_COUNTERSTAINS, value, re.IGNORECASE) for value in values)


def _are_stains(values: frozenset[str], key: str, pictures: int) -> bool:
    if not 1 < len(values) <= _MAX_CHANNELS:
        return False
    unknown = [value for value in values if not _STAIN.fullmatch(value)]
    has_counterstain = _has_counterstain(values)
    if key.startswith("folder"):
        return (has_counterstain and not unknown) or all(map(_is_channel_folder, values))
    if unknown:
        # Antibodies have any name, but come with a stain of the nuclei.
        is_last = key == "word 1 from the end"
        return has_counterstain and is_last and pictures > 1 and not any(map(_NOT_A_STAIN.fullmatch, unknown))
    # GFP_01 and mCherry_01 are as likely to be two cell lines.
    return key != "word 1" or not all(re.fullmatch(_PROTEINS, value, re.IGNORECASE) for value in values)


def _is_channel_folder(name: str) -> bool:
    return re.fullmatch(r"(ch|channel)[_ -]?\d\d?", name, re.IGNORECASE) is not None


def _has_a_dye_among_others(values: frozenset[str]) -> bool:
    return len(values) > 1 and any(re.fullmatch(_DYES, value, re.IGNORECASE) for value in values)


def _condition_keys(names: Sequence[Name], axes: Collection[str]) -> list[str]:
    """The folders; and the wells, unless folders that are not plates sort the pictures already."""
    folders = [key for key in _keys(names) if key.startswith("folder")]
    # In DMSO/stack 1/z01.tif, the inner folder is the picture.
    if len(folders) > 1 and all(name.without(axes).endswith("/") for name in names):
        folders.pop()
    varying = [key for key in folders if len({name.value(key) for name in names}) > 1]
    are_plates = all(_PLATE_FOLDER.search(value) for key in varying[-1:] for value in _values(names, key))
    return [*folders, "well"] if are_plates else folders
