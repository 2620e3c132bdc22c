"""The files of a bioimage.io package: a zip, a folder, or a description with its files beside it.

A zip is never unpacked, and a file that the description gives as a web address is never fetched.
"""

import contextlib
import hashlib
import importlib
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from urllib.parse import unquote, urlsplit

from affseg.errors import InputError
from affseg.store.formats.read_errors import reading
from affseg.store.limits import MAX_ENTRIES, past_limit
from affseg.store.paths import is_url
from affseg.store.records import refuse_newer

DESCRIPTION = "rdf.yaml"
#: The part of a description's `config` in which our own exports say more about themselves.
OWN_CONFIG, OWN_CONFIG_VERSION = "affseg", 1

_DESCRIPTIONS = ("bioimageio.yaml", DESCRIPTION, "model.yaml")
_MAX_BYTES = 2**31
_MAX_DESCRIPTION_BYTES = 2**20
_MAX_EXPANDED_LENGTH = 2 * _MAX_DESCRIPTION_BYTES
#: Weights hardly compress, so a large file that has shrunk more than this is not what it claims to be.
_MAX_COMPRESSION_RATIO, _HARMLESS_BYTES = 100, 2**26
_DAMAGED = "It is damaged. Get it again from whoever made it."


class NeedsTrust(InputError):
    """The package can be used only by running code that it holds."""


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and not path.is_dir()


def file_name(source: str) -> str:
    """The last part of a path or of a web address. Zenodo's addresses continue after that."""
    return (unquote(urlsplit(source).path).removesuffix("/content") if is_url(source) else source).rpartition("/")[2]


def is_package(path: Path) -> bool:
    if path.is_dir():
        return _description_in(path) is not None
    return path.suffix.lower() in (".zip", ".yaml", ".yml") and path.is_file()


class Package:
    """Holds no open file, so it can be sent to another process."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.resolve()
        self._is_zip = is_zip(path)
        if self._is_zip:
            name = _description_among(self._members())
        else:
            name = _description_in(path) if path.is_dir() else path.name
        if name is None:
            raise InputError(f"{path} holds no {DESCRIPTION}, so it is not a bioimage.io model. Choose another.")
        self._inner_folder = PurePosixPath(name).parent
        self.fields = self._parse(self.read(PurePosixPath(name).name, max_bytes=_MAX_DESCRIPTION_BYTES))
        refuse_newer(self.config(OWN_CONFIG).get("format_version"), OWN_CONFIG_VERSION, path)

    def config(self, section: str | None = None) -> dict[str, Any]:
        """The description's free-form `config`, or one program's `section` of it."""
        found = self.config().get(section) if section else self.fields.get("config")
        return found if isinstance(found, dict) else {}

    @property
    def is_ours(self) -> bool:
        """Whether it holds the model file that it was exported from."""
        return isinstance(self.config(OWN_CONFIG).get("model"), str)

    def file_names(self) -> list[str]:
        """The names of all that its zip or its folder holds."""
        return self._members() if self._is_zip else [part.name for part in self.path.iterdir()]

    @contextlib.contextmanager
    def own_model_file(self) -> Iterator[Path]:
        """A temporary copy of the model file that it was exported from."""
        if not self.is_ours:
            raise InputError(
                f"{self.path} holds another program's network. It can predict and segment, but it cannot be trained "
                "further or exported here. Segment with it, correct its objects, and train on those."
            )
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / self.path.name
            file.write_bytes(self.read(self.config(OWN_CONFIG)["model"]))
            yield file

    def read(self, source: str, sha256: str | None = None, *, max_bytes: int = _MAX_BYTES) -> bytes:
        """The file that the description calls `source`. Of a web address, only the last part counts."""
        with reading(str(self.path)):
            name = file_name(source) if is_url(source) else source
            self._check_inside(name)
            content = self._from_zip(name, max_bytes) if self._is_zip else self._from_folder(name, max_bytes)
        if content is None:
            remedy = "Nothing is downloaded: get the model as a complete zip." if is_url(source) else _DAMAGED
            raise InputError(f"{self.path} lacks its file {name}. {remedy}")
        if sha256 and hashlib.sha256(content).hexdigest() != sha256.lower():
            raise InputError(f"In {self.path}, {name} does not match its checksum. {_DAMAGED}")
        return content

    def _from_folder(self, name: str, max_bytes: int) -> bytes | None:
        folder = self.path if self.path.is_dir() else self.path.parent
        file = (folder / name).resolve()
        if not file.is_relative_to(folder):
            raise self._outside_error(name)
        if not file.is_file():
            return None
        if file.stat().st_size > max_bytes:
            raise past_limit(str(file), "bytes", max_bytes, _DAMAGED)
        return file.read_bytes()

    def _from_zip(self, name: str, max_bytes: int) -> bytes | None:
        with zipfile.ZipFile(self.path) as archive:
            if str(self._inner_folder / name) not in archive.namelist():
                return None
            member = archive.getinfo(str(self._inner_folder / name))
            max_bytes = min(max_bytes, max(_MAX_COMPRESSION_RATIO * self.path.stat().st_size, _HARMLESS_BYTES))
            if member.file_size > max_bytes:
                raise past_limit(f"In {self.path}, {name}", "bytes", max_bytes, _DAMAGED)
            # Python bounds the output of no other method.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError(f"{self.path} is compressed in an unusual way. Unpack it, and choose the folder.")
            with archive.open(member) as file:
                return file.read(member.file_size)

    def _members(self) -> list[str]:
        with reading(str(self.path)), zipfile.ZipFile(self.path) as archive:
            names = archive.namelist()
        if len(names) > MAX_ENTRIES:
            raise past_limit(str(self.path), "files", MAX_ENTRIES, "Choose a bioimage.io model.")
        for name in names:
            self._check_inside(name)
        return names

    def _check_inside(self, name: str) -> None:
        # Windows' rules are the stricter: they know both slashes, and drives.
        path = PureWindowsPath(name)
        if path.anchor or ".." in path.parts or "\0" in name:
            raise self._outside_error(name)

    def _outside_error(self, name: str) -> InputError:
        return InputError(f"{self.path} refers to {name!r}, which is outside it, so it is not opened. Choose another.")

    def _parse(self, text: bytes) -> dict[str, Any]:
        yaml = library("yaml")
        with reading(f"The description of {self.path}"):
            if _expanded_length(yaml.compose(text, yaml.SafeLoader), {}) > _MAX_EXPANDED_LENGTH:
                raise ValueError("it repeats itself without end")
            fields = yaml.safe_load(text)
        if not isinstance(fields, dict) or fields.get("type", "model") != "model" or "weights" not in fields:
            raise InputError(f"{self.path} does not describe a bioimage.io model. Choose another.")
        return fields


def _description_in(folder: Path) -> str | None:
    return _description_among([file.name for file in folder.glob("*.yaml")])


def _description_among(names: list[str]) -> str | None:
    """The description nearest the top: a zip that was made from a folder has all its files one level down."""
    found = [
        (len(path.parts), rank, name)
        for name, path in zip(names, map(PurePosixPath, names), strict=True)
        for rank, wanted in enumerate(_DESCRIPTIONS)
        if not path.name.startswith(".") and (path.name == wanted or path.name.endswith(f".{wanted}"))
    ]
    return min(found)[2] if found else None


def _expanded_length(node: Any, counted: dict[int, int]) -> int:
    """About the characters of a YAML node once its aliases are written out, which a few lines can make billions."""
    if id(node) not in counted:
        value = "" if node is None else node.value
        items = value if isinstance(value, list) else []
        children = (child for item in items for child in (item if isinstance(item, tuple) else (item,)))
        counted[id(node)] = 1 + len(value) + sum(_expanded_length(child, counted) for child in children)
    return counted[id(node)]


def library(module: str) -> Any:
    """Import a library of the extra `bioimageio`, when it is needed."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"bioimage.io models need a library that is missing ({error}). "
            'Install it with: pip install "napari-affseg[bioimageio]"'
        ) from error
