"""The events of a blockwise run, besides its progress."""

from dataclasses import dataclass
from pathlib import Path

from affseg.geometry import Box
from affseg.progress import Event
from affseg.store.image import Image, StoredArray
from affseg.text import counted, format_bytes, format_duration


@dataclass(frozen=True)
class Estimate(Event):
    """The time and disk space that the remaining blocks will take, extrapolated from the first few."""

    seconds: float
    bytes: int
    blocks: int
    things: str = "blocks"

    @property
    def text(self) -> str:
        disk = f" and up to {format_bytes(self.bytes)} of disk" if self.bytes else ""
        remaining = counted(self.blocks, self.things.removesuffix("s"))
        return f"About {format_duration(self.seconds)}{disk}, for the remaining {remaining}."


@dataclass(frozen=True)
class PartialResult(Event):
    """The objects of `box` in `image`, lazy and with coarser levels, that read as 0 until their block is done.

    They are not yet joined across blocks.
    """

    objects: StoredArray
    image: Image
    box: Box


@dataclass(frozen=True)
class BlockDone(Event):
    sample: int
    box: Box


@dataclass(frozen=True)
class Written(Event):
    """A finished output, and the number of its objects or channels."""

    path: Path
    count: int
    things: str = "objects"
