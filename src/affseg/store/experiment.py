"""Finding the pictures of an experiment: which files of a folder and its subfolders make each, and its condition."""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from affseg.errors import InputError, did_you_mean
from affseg.progress import NO_MONITOR, Monitor
from affseg.store import unfinished
from affseg.store.formats.dispatch import separate_images
from affseg.store.image import FileGroup, Image, ImageSpec
from affseg.store.name_parts import AXES, MERGED, Guess, Name, Part, Role, channel_name, guess_roles
from affseg.store.opening import as_image
from affseg.store.paths import (
    FOLDER_SUFFIXES,
    is_hidden,
    is_named_as_outlines,
    is_sidecar,
    is_url,
    listing,
    natural_key,
    split_existing,
    stem_of,
    without_guid,
)
from affseg.store.project import is_project
from affseg.store.saving import is_own_result
from affseg.text import counted

_LABEL_WORDS = r"masks?|labels?|lbl|seg|segmentation|gt|ground[_ -]?truth|annotations?|objects|affinities"
_LABELS = re.compile(rf"(^|/)({_LABEL_WORDS})/|[_ .-]({_LABEL_WORDS})\d*$|(^|/)(masks?|labels)[\d_ -][^/]*$", re.I)
_THUMBNAIL = re.compile(r"(^|/)thumb(nail)?s?/|(^|[/_ .-])thumb(nail)?$", re.IGNORECASE)
#: Micro-Manager goes on in a numbered file after 4 GB. The first file opens them all.
_CONTINUED = re.compile(r"(.*(?:MMStack|NDTiffStack).*)_\d+")
#: The files of each folder whose headers are read, to see whether it holds results of ours.
_PROBES = 2
_MAX_EXAMPLES = 4
_OURS = "results of this program"


@dataclass(frozen=True)
class Picture:
    """One field of view, in one file or several."""

    #: Unique in its experiment: DMSO/a.tif; or for several files what their names share, such as DMSO/B02_s1.
    name: str
    condition: str
    #: What `as_image(source.path, source)` opens, and what a project refers to.
    source: ImageSpec
    #: The name without a suffix, which is unique too. Outputs are called by it.
    stem: str

    def open(self) -> Image:
        return as_image(self.source.path, self.source)


@dataclass(frozen=True)
class Incomplete:
    """Files that make no picture, for a `reason`. The other fields are those that the picture would have."""

    name: str
    condition: str
    stem: str
    reason: str


@dataclass(frozen=True)
class VaryingPart:
    """A part that differs from name to name, with the first few of its `examples` as they are written."""

    key: str
    examples: tuple[str, ...]
    role: Role

    @property
    def title(self) -> str:
        return listing(self.examples, _MAX_EXAMPLES)


@dataclass(frozen=True)
class _File:
    #: Below the experiment's folder. It may go on inside the file, to a scene or an array.
    relative: str
    path: Path
    #: What the parts are taken from: `relative` without suffixes.
    text: str

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()


@dataclass(frozen=True)
class _Grouped:
    pictures: list[Picture] = field(default_factory=list)
    incomplete: list[Incomplete] = field(default_factory=list)
    merged: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Experiment:
    """The files below `folder`, grouped into pictures by the `roles` of the parts of their names."""

    folder: Path
    #: By the `key` of each part. They are plain text, so a project can store them for `regrouped`.
    roles: Mapping[str, Role]
    _files: Sequence[_File] = field(repr=False)
    _guess: Guess = field(repr=False)
    _skipped: Mapping[str, Sequence[str]] = field(repr=False)

    @property
    def pictures(self) -> Sequence[Picture]:
        """In the natural order of their names."""
        return self._grouped.pictures

    @property
    def incomplete(self) -> Sequence[Incomplete]:
        return self._grouped.incomplete

    @property
    def left_out(self) -> Mapping[str, Sequence[str]]:
        """The files that are no pictures, by what they are taken for."""
        kinds = {**self._skipped, "overlays or projections of other files": self._grouped.merged}
        return {kind: files for kind, files in kinds.items() if files}

    @cached_property
    def parts(self) -> Sequence[VaryingPart]:
        """The parts whose role matters, in the order in which they stand in the names."""
        examples: dict[str, dict[str, str]] = defaultdict(dict)
        for name in self._guess.names:
            for part in name.parts:
                examples[part.key].setdefault(part.value, name.text[part.start : part.stop])
        return [
            VaryingPart(key, tuple(sorted(texts.values(), key=natural_key)[: _MAX_EXAMPLES + 1]), self.roles[key])
            for key, texts in examples.items()
            if len(texts) > 1 and key != MERGED
        ]

    def regrouped(self, roles: Mapping[str, str]) -> Experiment:
        """The same files, with other roles for the parts of these keys. Nothing is read."""
        for word, known in (*((key, self.roles) for key in roles), *((role, list(Role)) for role in roles.values())):
            if word not in known:
                raise InputError(f"'{word}' is no part of these names, nor a role of one.{did_you_mean(word, known)}")
        changed = {**self.roles, **{key: Role(role) for key, role in roles.items()}}
        return Experiment(self.folder, changed, self._files, self._guess, self._skipped)

    def describe(self) -> list[str]:
        """Sentences on what was found, for the user to read before work starts."""
        groups = [picture.source.files for picture in self.pictures if picture.source.files]
        files = len(self.pictures) + sum(len(group.paths) - 1 for group in groups)
        conditions = Counter(picture.condition for picture in self.pictures)
        each = _some([f"{condition} ({count})" for condition, count in conditions.items()], 12)
        sentences = [
            f"{counted(len(self.pictures), 'picture')} from {counted(files, 'file')}, "
            f"in {counted(len(conditions), 'condition')}: {each or 'none'}."
        ]
        for role, axis in AXES.items():
            titles = [part.title for part in self.parts if part.role is role]
            if titles and any(axis in group.axes for group in groups):
                sentences.append(f"Files that differ in {' and '.join(titles)} are the {role}s of one picture.")
        sentences += [f"Left out as {kind}: {_some(names)}." for kind, names in self.left_out.items()]
        if self.incomplete:
            names = [picture.name for picture in self.incomplete]
            sentences.append(f"Left out, since files are missing or doubled: {_some(names)}.")
        sentences += [
            f"Files that differ in {part.title} are taken for separate pictures, not for channels, planes or times."
            for part in self.parts
            if part.key in self._guess.unsure and part.role is Role.PICTURE
        ]
        return [*sentences, *self._grouped.warnings]

    @cached_property
    def _grouped(self) -> _Grouped:
        return _Grouper(self.folder, self.roles, self._guess.names).group(self._files)


def is_experiment_pattern(path: Any) -> bool:
    """Whether `path` is a pattern that reaches into subfolders at any depth, such as experiment/**/*.tif."""
    return isinstance(path, str | os.PathLike) and not is_url(path) and "**" in Path(path).parts


def find_experiment(place: Path, monitor: Monitor = NO_MONITOR, *, outputs: Path | None = None) -> Experiment:
    """The pictures in a folder and its subfolders, or those that a pattern matches. No pixel is read.

    Only files that may hold several scenes are opened, and two of each folder. `outputs` is a pattern such as
    out/*.tif: results of ours that fit it, at any depth, are left out even if they lie among the pictures.
    """
    folder, pattern = split_existing(place.expanduser().absolute())
    wild = max((depth for depth, part in enumerate(pattern, 1) if re.search(r"[*?]|\[.+\]", part)), default=0)
    if not folder.is_dir() or (pattern and not wild):
        raise InputError(f"{place} is not a folder. Choose the folder that holds the experiment's pictures.")
    skipped: dict[str, list[str]] = defaultdict(list)
    found = list(_images_below(folder, skipped, monitor))
    if pattern:
        matches = set(map(Path, glob.glob(str(Path(*pattern[:wild])), root_dir=folder, recursive=True)))  # noqa: PTH207
        found = [path for path in found if path in matches]
    kinds = _kinds(folder, found, outputs and outputs.absolute(), monitor)
    files = []
    for path in found:
        monitor.check()
        if kinds[path]:
            skipped[kinds[path]].append(path.as_posix())
        else:
            files += _files_in(folder, path, pattern[wild:])
    if not files:
        raise InputError(f"There is no picture in {place}. Check the path.")
    guess = guess_roles([file.text for file in files])
    return Experiment(folder, guess.roles, files, guess, dict(skipped))


def _images_below(folder: Path, skipped: dict[str, list[str]], monitor: Monitor) -> Iterator[Path]:
    """The images in natural order, relative to `folder`. Folders that are passed over are added to `skipped`."""
    seen = set()

    def note(error: OSError) -> None:
        skipped["folders that cannot be read"].append(str(error.filename))

    for parent, folders, files in os.walk(folder, onerror=note, followlinks=True):
        monitor.check()
        here, real = Path(parent), os.path.realpath(parent)
        if real in seen or (here != folder and (is_project(here) or unfinished.is_marked(here))):
            skipped["links to other folders" if real in seen else _OURS].append(here.relative_to(folder).as_posix())
            folders.clear()
            continue
        seen.add(real)
        containers = [name for name in folders if name.lower().endswith(FOLDER_SUFFIXES)]
        folders[:] = sorted(
            (name for name in folders if not is_hidden(name) and name not in containers), key=natural_key
        )
        names = [name for name in (*files, *containers) if stem_of(name) != name and not is_hidden(name)]
        relative = here.relative_to(folder)
        # A zip beside pictures is an archive, or a set of ImageJ's ROIs.
        yield from (relative / name for name in sorted(names, key=natural_key) if not _is_plain_zip(name))


def _is_plain_zip(name: str) -> bool:
    return name.lower().endswith(".zip") and not name.lower().endswith(".zarr.zip")


def _kinds(folder: Path, paths: Sequence[Path], outputs: Path | None, monitor: Monitor) -> dict[Path, str]:
    """What each of the files is, if it is no picture; and otherwise an empty string."""
    texts = {path: _text(path) for path in paths}
    present = set(texts.values())
    kinds = dict.fromkeys(paths, "")
    for path, text in texts.items():
        continued = _CONTINUED.fullmatch(text)
        if _LABELS.search(text) or is_named_as_outlines(path.name):
            kinds[path] = "labels"
        elif is_sidecar(path.name) or _THUMBNAIL.search(text):
            kinds[path] = "thumbnails"
        elif continued and continued[1] in present:
            kinds[path] = "continuations of other files"
    # Whoever names only such files means them.
    if all(kinds.values()):
        kinds = dict.fromkeys(paths, "")
    for _, siblings in itertools.groupby([path for path in paths if not kinds[path]], lambda path: path.parent):
        monitor.check()
        files = list(siblings)
        has_results = any(is_own_result(folder / path) for path in files[:_PROBES])
        for path in files:
            is_suspect = outputs and path.match(outputs.name) and (folder / path).is_relative_to(outputs.parent)
            if (has_results or is_suspect) and is_own_result(folder / path):
                kinds[path] = _OURS
    return kinds


def _text(path: Path) -> str:
    return "/".join((*path.parts[:-1], without_guid(stem_of(path.name))))


def _files_in(folder: Path, path: Path, inner: Sequence[str]) -> list[_File]:
    """The file, or the array `inner` of it; or each of its scenes, or the fields of a plate."""
    whole, text = folder / path, _text(path)
    real = Path(os.path.realpath(whole))
    # Micro-Manager has one position in each file, but opening any reads the headers of all.
    scenes = None if inner or "MMStack" in path.name else separate_images(whole)
    keys = [Path(scene).relative_to(whole).parts for scene in scenes.values()] if scenes else [tuple(inner)]
    files = []
    for key in keys:
        # The field B/3/0 of a plate is named so that its well shows.
        ending = re.sub(r"^_([A-P])_(\d\d?)_", r"_\1\2_", "".join(f"_{name}" for name in key)) if scenes else ""
        files.append(_File(path.joinpath(*key).as_posix(), real.joinpath(*key), text + ending))
    return files


#: A file's place along one axis: the values of the parts that have that role.
_Place = tuple[str, ...]


@dataclass(frozen=True)
class _Member:
    file: _File
    name: Name
    places: dict[Role, _Place]


class _Grouper:
    """Puts the files whose names differ only in channel, plane and time together."""

    def __init__(self, folder: Path, roles: Mapping[str, Role], names: Sequence[Name]) -> None:
        self._folder, self._roles, self._names = folder, roles, names
        self._axis_keys = {key for key, role in roles.items() if role in AXES}
        conditions = [key for key, role in roles.items() if role is Role.CONDITION]
        varying = [key for key in conditions if len({name.value(key) for name in names}) > 1]
        self._condition_keys = varying or conditions[-1:]

    def group(self, files: Sequence[_File]) -> _Grouped:
        result = _Grouped()
        members = [
            _Member(file, name, {role: self._place(name, role) for role in AXES})
            for file, name in zip(files, self._names, strict=True)
        ]
        groups: dict[tuple[str, str], list[_Member]] = defaultdict(list)
        for member in self._without_merged(members, result.merged):
            # Files with no part that could differ are two pictures, even if only a GUID tells them apart.
            shared = member.name.without(self._axis_keys) if any(member.places.values()) else member.file.relative
            groups[shared, member.file.suffix].append(member)
        channels = {key: frozenset(member.places[Role.CHANNEL] for member in group) for key, group in groups.items()}
        several = Counter(places for places in channels.values() if len(places) > 1)
        usual = max(several, key=lambda places: (several[places], len(places)), default=frozenset())
        taken: set[str] = set()
        for key, group in sorted(groups.items(), key=lambda item: natural_key(item[0][0])):
            stem = self._unused_stem(key[0], group, taken)
            name = stem if len(group) > 1 else group[0].file.relative
            condition = self._condition(group[0].name)
            if fault := self._fault(group, usual - channels[key] if channels[key] < usual else ()):
                result.incomplete.append(Incomplete(name, condition, stem, fault))
            else:
                result.pictures.append(Picture(name, condition, self._source(group), stem))
        result.warnings.extend(self._warnings(list(groups.values()), len(several)))
        return result

    def _parts(self, name: Name, role: Role) -> list[Part]:
        """Numbers come before words, and the last number first: CellVoyager's A02C01 is the first channel."""
        parts = [part for part in reversed(name.parts) if self._roles[part.key] is role]
        return sorted(parts, key=lambda part: not part.value.isdecimal()) if role is Role.CHANNEL else parts[::-1]

    def _place(self, name: Name, role: Role) -> _Place:
        return tuple(part.value.casefold() for part in self._parts(name, role))

    def _without_merged(self, members: Sequence[_Member], merged: list[str]) -> Iterator[_Member]:
        """Leave out a.tif and a_overlay.tif beside a_c1.tif and a_c2.tif, whose objects would be counted twice."""
        cut = {MERGED, *self._axis_keys}
        families = defaultdict(list)
        for member in members:
            families[member.name.without(cut).replace("//", "/").strip("/")].append(member)
        for family in families.values():
            spanned = [role for role in AXES if len({member.places[role] for member in family} - {()}) > 1]
            is_whole = [all(member.places[role] for role in spanned) for member in family]
            for member, whole in zip(family, is_whole, strict=True):
                if whole or not any(is_whole):
                    yield member
                else:
                    merged.append(member.file.relative)

    def _unused_stem(self, shared: str, group: Sequence[_Member], taken: set[str]) -> str:
        """Unique whatever the case, as on the disks of Windows and macOS."""
        text = shared if len(group) > 1 else group[0].file.text
        wanted = "/".join(filter(None, text.split("/"))) or self._folder.name
        stems = itertools.chain([wanted], (f"{wanted}-{number}" for number in itertools.count(2)))
        stem = next(stem for stem in stems if stem.casefold() not in taken)
        taken.add(stem.casefold())
        return stem

    def _condition(self, name: Name) -> str:
        return "/".join(part.value for part in name.parts if part.key in self._condition_keys) or self._folder.name

    def _fault(self, group: Sequence[_Member], missing_channels: Collection[_Place]) -> str | None:
        if missing_channels:
            channels = listing([place[0] for place in sorted(missing_channels)])
            return f"It has no file for the channel {channels}, which the other pictures have. Add that file."
        by_place: dict[tuple[_Place, ...], _Member] = {}
        for member in group:
            other = by_place.setdefault(tuple(member.places.values()), member)
            if other is not member:
                both = f"{other.file.relative} and {member.file.relative}"
                return f"{both} are named as the same channel, plane and time. Move one of them away."
        for places in itertools.product(*(_along(group, role) for role in AXES)):
            if places not in by_place:
                where = ", ".join(f"{role} {place[0]}" for role, place in zip(AXES, places, strict=True) if place)
                return f"It has no file for {where}. Each channel needs the same planes and times: add that file."
        return None

    def _source(self, group: Sequence[_Member]) -> ImageSpec:
        if len(group) == 1:
            return ImageSpec(path=str(group[0].file.path))
        ordered = sorted(group, key=lambda member: [_order(place) for place in member.places.values()])
        counts = {axis: count for role, axis in AXES.items() if (count := len(_along(group, role))) > 1}
        first = ordered[0].file.path
        names = [
            next(filter(None, map(channel_name, self._parts(member.name, Role.CHANNEL))), "")
            for member in ordered[: counts.get("c", 0)]
        ]
        files = FileGroup(
            axes="".join(counts),
            counts=tuple(counts.values()),
            paths=tuple(_relative(member.file.path, first.parent) for member in ordered),
            channel_names=tuple(names) if all(names) else (),
        )
        return ImageSpec(path=str(first), files=files)

    def _warnings(self, groups: Sequence[Sequence[_Member]], kinds_of_channels: int) -> Iterator[str]:
        if kinds_of_channels > 1:
            yield "The pictures differ in their channels, so a channel's number does not mean the same in all of them."
        for role in (Role.PLANE, Role.TIME):
            if uneven := [group[0].file.relative for group in groups if _has_gaps(_along(group, role))]:
                yield f"The {role}s that go with {_some(uneven)} are not evenly numbered, so some may be missing."
        stems = Counter(group[0].file.text for group in groups)
        if doubled := [PurePosixPath(text).name for text, count in stems.items() if count > 1]:
            yield f"Several files are named {_some(doubled)}. If they show one picture, it is counted twice."


def _some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _order(place: _Place) -> list[Any]:
    return [natural_key(value) for value in place]


def _along(group: Sequence[_Member], role: Role) -> list[_Place]:
    return sorted({member.places[role] for member in group}, key=_order)


def _has_gaps(places: Sequence[_Place]) -> bool:
    numbers = [int(place[0]) for place in places if len(place) == 1 and place[0].isdecimal()]
    return len({after - before for before, after in itertools.pairwise(numbers)}) > 1


def _relative(path: Path, folder: Path) -> str:
    return path.name if path.parent == folder else Path(os.path.relpath(path, folder)).as_posix()
