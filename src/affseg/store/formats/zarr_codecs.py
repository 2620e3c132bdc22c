"""The allow-list of zarr codecs, since an array's metadata may name one that unpickles; and checks of chunks."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any

from affseg.errors import InputError

_COMPRESSORS = {"blosc", "bz2", "gzip", "lz4", "lzma", "pcodec", "zfpy", "zlib", "zstd"}
_PICTURES = {"jpeg", "jpeg2k", "jpegxl", "png", "webp"}
_FILTERS = {"astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"}
_LAYOUTS = {"bytes", "endian", "sharding_indexed", "transpose", "vlen-bytes", "vlen-utf8"}
_CHECKSUMS = {"adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"}
_ALLOWED = _COMPRESSORS | _PICTURES | _FILTERS | _LAYOUTS | _CHECKSUMS

#: A Blosc chunk starts with its flags, its size once unpacked, that of its blocks, and its own.
_BLOSC_HEADER = struct.Struct("<4xI4xI")


def check_codecs(name: str, metadata: Mapping[str, Any]) -> None:
    for codec in map(str, _codecs_in(metadata)):
        if codec.removeprefix("numcodecs.").removeprefix("imagecodecs_") not in _ALLOWED:
            raise InputError(
                f"{name} is stored with the codec '{codec[:60]}', which is not read, since a codec can run code. "
                "Have it saved again with a usual compression, such as Blosc or Zstandard."
            )


class ChecksChunks:
    """A mixin for zarr stores that refuses the damaged chunks which zarr and Blosc would decode unchecked."""

    #: If its chunks are Blosc's, the most bytes that one unpacks to.
    blosc_bytes: int | None = None

    async def get(self, key: str, *arguments: Any, **options: Any) -> Any:
        content = await super().get(key, *arguments, **options)  # type: ignore[misc]
        if content is None:
            return None
        # A failed copy leaves files of no bytes, and zarr takes such a shard for one that is all zeros.
        if not len(content):
            raise ValueError(f"the file {key} is empty")
        if self.blosc_bytes:
            unpacked, packed = _BLOSC_HEADER.unpack(content[:16].to_bytes().ljust(16, b"\xff"))
            if unpacked > self.blosc_bytes or packed > len(content):
                raise ValueError(f"the file {key} is cut short, or holds more than a chunk")
        return content


def _codecs_in(entry: Any) -> Iterator[Any]:
    """The names of the codecs in v2 or v3 metadata, at any depth; and whatever else stands in a codec's place."""
    for key in ("compressor", "filters", "codecs", "index_codecs"):
        if not (listed := entry.get(key)):
            continue
        for codec in listed if isinstance(listed, list) and key != "compressor" else [listed]:
            options = codec.get("configuration") or {} if isinstance(codec, dict) else None
            if not isinstance(options, dict):
                yield codec
                continue
            # zarr lets an `id` among the options stand in for the name.
            yield from (part[label] for part in (codec, options) for label in ("id", "name") if label in part)
            if codec.get("name") == "sharding_indexed":
                yield from _codecs_in(options)
