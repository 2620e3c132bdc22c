"""What the user may say about a run over a whole image or a folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from affseg.annotation.placement import PlacedLabels
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.store.image import Image, Labels

#: Unless the user chooses, the network's outputs are kept for up to this many voxels.
_SMALL = 2**27


@dataclass(frozen=True)
class RunOptions:
    #: Where the objects are saved, beside being kept in the project.
    out: Path | None = None
    box: Sequence[slice] | None = None
    mask: Labels | None = None
    keep_outputs: bool | None = None
    scheduler: str | None = None

    def region(self, image: Image) -> tuple[Box, PlacedLabels | None]:
        """The box and the mask in the voxels of `image`. Those that do not fit it are refused."""
        box = image.box if self.box is None else image.box_of(self.box)
        if not box.size:
            raise InputError(f"The box holds no voxel of {image.name}, which is {image.describe()}. Correct it.")
        return box, PlacedLabels(self.mask, image) if self.mask else None

    def keeps_outputs(self, image: Image) -> bool:
        is_small = image.samples * self.region(image)[0].size <= _SMALL
        return is_small if self.keep_outputs is None else self.keep_outputs
