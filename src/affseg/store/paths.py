"""The paths that users type: URLs, globs, paths that continue inside a file, and pairing files by name."""

import glob
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from affseg.errors import InputError

PICTURE_SUFFIXES = (".tif", ".tiff", ".png", ".jpg", ".jpeg")
MRC_SUFFIXES = (".mrc", ".mrcs", ".rec", ".map", ".st", ".ali")
NIFTI_SUFFIXES = (".nii", ".nii.gz")
_OTHER_TIFFS = (".btf", ".tf2", ".tf8", ".lsm", ".stk", ".svs", ".ndpi", ".scn", ".bif", ".qptiff", ".ptif", ".flex")
VENDOR_SUFFIXES = (".czi", ".nd2", ".lif", ".ims", *MRC_SUFFIXES, *NIFTI_SUFFIXES)
#: Of the files of outlines. A .zip may be one too.
OUTLINE_SUFFIXES = (".roi", ".geojson", ".geojson.gz")
#: Of the files that are images; of those, outlines and the files that are containers; and of the folders that are.
IMAGE_SUFFIXES = (*PICTURE_SUFFIXES, *_OTHER_TIFFS, *VENDOR_SUFFIXES, ".npy")
FILE_SUFFIXES = (*IMAGE_SUFFIXES, *OUTLINE_SUFFIXES, ".zip", ".h5", ".hdf", ".hdf5")
FOLDER_SUFFIXES = (".zarr", ".n5")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_SUFFIXES = re.compile(f"({'|'.join(map(re.escape, ('.ome', *FILE_SUFFIXES, *FOLDER_SUFFIXES)))})+$", re.IGNORECASE)
_GUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", re.IGNORECASE)
_RAW_WORDS = {"raw", "image", "img", "im"}
_LABEL_WORDS = {"label", "lbl", "seg", "segmentation", "mask", "gt", "truth", "instance", "id", "object", "fragment"}
_ROLE_WORDS = _RAW_WORDS | _LABEL_WORDS | {"cp", "annotation"}
#: These are left out of names only as a last resort, since images are often named for a region of interest too.
_OUTLINE_WORDS = {"roi", "roiset", "outline", "detection"}


def is_url(path: Any) -> bool:
    return isinstance(path, str) and re.match(r"[a-z][a-z0-9+]+://", path, re.IGNORECASE) is not None


def split_existing(path: Path) -> tuple[Path, tuple[str, ...]]:
    """The longest start of `path` that is on the disk, and the names that follow it."""
    start = next((place for place in (path, *path.parents) if os.path.exists(place)), path)  # noqa: PTH110
    return start, path.relative_to(start).parts


def is_present(path: Path) -> bool:
    """Whether `path` exists, or leads into a file that does."""
    start, rest = split_existing(path)
    return start.is_file() if rest else start.exists()


def is_hidden(name: str) -> bool:
    """Whether a file or folder was left by a file manager, or is meant not to be seen."""
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")


def is_sidecar(name: str) -> bool:
    """Whether a file only accompanies an image: a thumbnail from ImageXpress, Cellpose's notes, or outlines."""
    is_thumbnail = without_guid(stem_of(name)).lower().endswith("_thumb")
    return is_thumbnail or name.endswith("_seg.npy") or is_named_as_outlines(name)


def is_named_as_outlines(name: str) -> bool:
    return name.lower().endswith(("roiset.zip", "rois.zip", *OUTLINE_SUFFIXES))


def without_guid(stem: str) -> str:
    """ImageXpress ends each name with a GUID."""
    return _GUID.sub("", stem) or stem


def stem_of(name: str) -> str:
    """A file's name without the suffixes of image formats, such as `.ome.tif`."""
    return _SUFFIXES.sub("", name)


def container_index(parts: Sequence[str]) -> int:
    """Which of a path's `parts` is the file: the last with the suffix of an image format, or else the last of all."""
    return max((n for n, part in enumerate(parts) if stem_of(part) != part), default=len(parts) - 1)


def natural_key(name: str) -> list[Any]:
    """A sort key that puts 2 before 10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", name.casefold()))]


def is_named_as_labels(name: str) -> bool:
    words = {word.removesuffix("s") for word in re.findall(r"[a-z]+", name.lower())}
    return bool(words & _LABEL_WORDS) and "raw" not in words


def expand_glob(pattern: Any, *, tables: bool = False) -> dict[str, str] | None:
    """The images, or with `tables` any files, that a glob matches, each under a unique name; None if it is no glob."""
    if not isinstance(pattern, str | os.PathLike) or is_url(pattern):
        return None
    start, rest = split_existing(Path(pattern).expanduser())
    wild = [place for place, part in enumerate(rest, 1) if re.search(r"[*?]|\[.+\]", part)]
    if not wild or start.is_file():
        return None
    # What follows the last wildcard may lie inside a file, where no glob reaches.
    outer, inner = Path(*rest[: wild[-1]]), rest[wild[-1] :]
    matches = map(Path, sorted(glob.glob(str(outer), root_dir=start, recursive=True), key=natural_key))  # noqa: PTH207
    found = [match for match in matches if _may_be_image(start / match, inner, tables=tables)]
    # A pattern that ends in .zip asks for sets of ROIs, however they are named.
    if outer.suffix.lower() != ".zip":
        found = [match for match in found if not is_sidecar(match.name)] or found
    if not found:
        raise InputError(f"{pattern} does not exist, and as a pattern it matches no image. Check the path.")
    names = ["_".join(map(stem_of, match.parts[wild[0] - 1 :])) for match in found]
    counts = Counter(map(str.casefold, names))
    if twice := next((name for name in names if counts[name.casefold()] > 1), None):
        raise InputError(f"{pattern} matches more than one image named {twice}. Narrow it down, as in *.tif")
    return {name: str(start.joinpath(match, *inner)) for name, match in zip(names, found, strict=True)}


def _may_be_image(path: Path, inner: Sequence[str], *, tables: bool) -> bool:
    is_readable = (tables or path.is_dir() or stem_of(path.name) != path.name) and not is_hidden(path.name)
    return is_readable and is_present(path.joinpath(*inner))


@dataclass(frozen=True)
class Pairing:
    """Names, or paths, that belong together, and those of either side that have no partner."""

    pairs: dict[str, str]
    lone_raw: list[str]
    lone_labels: list[str]

    def describe_unpaired(self) -> str:
        """Sentences that name what has no partner; empty if there is nothing."""
        sides = (("There are no labels for", self.lone_raw), ("There is no image for", self.lone_labels))
        return " ".join(f"{words} {listing([Path(n).name for n in names])}." for words, names in sides if names)


def pair_by_name(raws: Sequence[str], labels: Sequence[str]) -> Pairing:
    """Match file names, as they are or else apart from case, leading zeros and words such as `_masks`."""
    pairs: dict[str, str] = {}
    for key in (lambda name: stem_of(Path(name).name), _pairing_key, _key_without_outline_words):
        taken = set(pairs.values())
        left = _by_unique_key([name for name in raws if name not in pairs], key)
        right = _by_unique_key([name for name in labels if name not in taken], key)
        pairs |= {name: right[found] for found, name in left.items() if found in right}
    taken = set(pairs.values())
    return Pairing(
        {name: pairs[name] for name in raws if name in pairs},
        [name for name in raws if name not in pairs],
        [name for name in labels if name not in taken],
    )


def _by_unique_key(names: Sequence[str], key: Any) -> dict[Any, str]:
    counts = Counter(map(key, names))
    return {key(name): name for name in names if counts[key(name)] == 1}


def _pairing_key(name: str) -> tuple[str | int, ...]:
    # macOS stores accents apart from their letters, and other systems do not.
    text = unicodedata.normalize("NFC", stem_of(Path(name).name)).casefold()
    words = re.findall(r"\d+|[^\W\d_]+", text)
    return tuple(int(word) if word.isdecimal() else word for word in words if word.removesuffix("s") not in _ROLE_WORDS)


def _key_without_outline_words(name: str) -> tuple[str | int, ...]:
    return tuple(word for word in _pairing_key(name) if str(word).removesuffix("s") not in _OUTLINE_WORDS)


def listing(names: Sequence[str], most: int = 12) -> str:
    return ", ".join([*names[:most], "..."] if len(names) > most else names)
