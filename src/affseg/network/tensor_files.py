"""Safetensors files, with JSON metadata and a checksum of both."""

import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from affseg.errors import InputError
from affseg.store.atomic import write_bytes
from affseg.store.formats.read_errors import reason
from affseg.store.limits import check_tensor_file
from affseg.store.records import damaged, parse_json

#: There is only one key, since safetensors writes several in an order that differs from run to run.
_KEY = "affseg"
_CHECKSUM = "crc32"

REMEDY = "Copy it again, or restore it from a backup."


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_bytes(
        path, safetensors.torch.save(plain, {_KEY: json.dumps({**metadata, _CHECKSUM: _checksum(plain, metadata)})})
    )


def is_own_tensor_file(path: Path) -> bool | None:
    """Whether `write_tensors` wrote the file. None if it is no safetensors file."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return _KEY in (file.metadata() or {})
    except safetensors.SafetensorError:
        return None


def read_tensors(
    path: Path,
    check: Callable[[dict[str, Any]], object] | None = None,
    *,
    origin: Path | None = None,
    remedy: str = REMEDY,
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and metadata of a file. `check` may refuse the metadata before any tensor is read.

    Errors name any `origin` that `path` is a copy of, and end with the sentence `remedy`.
    """
    origin = origin or path
    check_tensor_file(path, remedy, origin)
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = parse_json((file.metadata() or {}).get(_KEY, "null"), origin, remedy)
            if not isinstance(metadata, dict):
                raise InputError(f"{origin} was not written by napari-affseg, or is damaged. Choose another file.")
            stated = metadata.pop(_CHECKSUM, None)
            if check:
                check(metadata)
            # Copies, because Windows cannot replace a file that is still mapped.
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
        # A program that changes a file on purpose may leave the checksum out.
        if stated is not None and stated != _checksum(tensors, metadata):
            raise damaged(origin, "it does not match its checksum", remedy)
    except (safetensors.SafetensorError, RuntimeError, TypeError) as error:
        raise damaged(origin, reason(error), remedy) from error
    return tensors, metadata


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps(metadata).encode())
    for name in sorted(tensors):
        values = tensors[name].numpy()
        checksum = zlib.crc32(json.dumps([name, values.dtype.name, values.shape]).encode(), checksum)
        checksum = zlib.crc32(values.tobytes(), checksum)
    return checksum
