"""Versioned JSON records, and the errors for one that is damaged or of a newer format."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from affseg.errors import InputError
from affseg.store.atomic import with_retries
from affseg.store.limits import MAX_METADATA_BYTES, past_limit

_RESTORE = "Restore it from a backup."


class Record(BaseModel):
    """The base of stored records. The default of a `*_version` field is the newest version that can be read."""

    model_config = ConfigDict(frozen=True, extra="forbid")


_R = TypeVar("_R", bound=Record)


class NewerFormat(InputError):
    """A file from a newer release. Unlike a damaged one, it must be neither moved nor replaced."""


def refuse_newer(stated: Any, known: int, place: Path) -> None:
    """Raise if the version `stated` by the file or folder at `place` is above the `known` one."""
    if isinstance(stated, int) and stated > known:
        raise NewerFormat(f"{place} was made by a newer napari-affseg. Upgrade to open it.")


def read_record(path: Path, kind: type[_R], remedy: str = _RESTORE) -> _R:
    """Read a record. If it is damaged, the InputError ends with the sentence `remedy`."""
    if path.stat().st_size > MAX_METADATA_BYTES:
        raise past_limit(str(path), "bytes", MAX_METADATA_BYTES, remedy)
    if not path.is_file():
        raise damaged(path, "it is not a file", remedy)
    return parse_record(parse_json(with_retries(path.read_bytes), path, remedy), path, kind, remedy)


def parse_json(text: bytes | str, path: Path, remedy: str = _RESTORE) -> Any:
    try:
        return json.loads(text, parse_int=_int64)
    except (ValueError, RecursionError) as error:
        raise damaged(path, str(error), remedy) from error


def parse_record(content: Any, path: Path, kind: type[_R], remedy: str = _RESTORE) -> _R:
    """Validate `content`, which was read from `path`, as a `kind`."""
    if not isinstance(content, dict):
        raise damaged(path, "it holds something else", remedy)
    for name in (name for name in kind.model_fields if name.endswith("_version")):
        if not isinstance(content.get(name), int):
            raise damaged(path, f"it states no {name.replace('_', ' ')}", remedy)
        refuse_newer(content[name], kind.model_fields[name].default, path)
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        fault = ": ".join(filter(None, (".".join(map(str, first["loc"])), first["msg"])))
        raise damaged(path, fault, remedy) from error


def damaged(path: Path, fault: str, remedy: str = _RESTORE) -> InputError:
    return InputError(f"{path} is damaged ({fault[:200]}). {remedy}")


def _int64(text: str) -> int:
    if abs(int(text)) >= 2**63:
        raise ValueError("it holds a number that is too large")
    return int(text)
