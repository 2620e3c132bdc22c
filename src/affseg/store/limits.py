"""The limits past which a file is taken to be damaged, and is refused before memory is spent on it."""

import math
from collections.abc import Sequence

from affseg.errors import InputError
from affseg.geometry import format_shape

LONGEST_AXIS = 2**31 - 1
MAX_VOXELS = 2**54
MAX_CHANNELS = 4096
MAX_SAMPLES = 10**6
#: A chunk, or a picture that has none, is decoded whole.
MAX_CHUNK_BYTES = 2**32
MAX_METADATA_BYTES = 2**26
#: Of a file of weights or other arrays, which is read whole.
MAX_TENSOR_BYTES = 2**33
#: Of all the arrays of one snapshot.
MAX_SNAPSHOT_BYTES = 2**30
#: Groups within groups, and all the groups and arrays of one container.
DEEPEST = 16
MAX_ENTRIES = 20_000
MAX_LEVELS = 32


def past_limit(name: str, what: str, limit: int, advice: str = "Its metadata may be damaged.") -> InputError:
    return InputError(f"{name} has more than {limit:,} {what}, which is the limit. {advice}")


def check_shape(name: str, shape: Sequence[int]) -> None:
    advice = f"Its metadata gives a shape of {format_shape(min(n, 10**99) for n in shape)}, and may be damaged."
    if max(shape, default=0) > LONGEST_AXIS:
        raise past_limit(name, "voxels along one axis", LONGEST_AXIS, advice)
    if math.prod(shape) > MAX_VOXELS:
        raise past_limit(name, "voxels", MAX_VOXELS, advice)


def check_chunks(name: str, chunks: Sequence[int], itemsize: int) -> None:
    if min(chunks, default=1) < 1:
        raise InputError(f"The metadata of {name} gives chunks of {format_shape(chunks)}, so it is damaged.")
    if math.prod(chunks) * itemsize > MAX_CHUNK_BYTES:
        raise past_limit(name, "bytes in one piece", MAX_CHUNK_BYTES, "Save it again in smaller chunks or tiles.")
