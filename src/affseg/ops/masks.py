"""The topology of one side of a binary picture, which tells objects from backgrounds, boundaries and outlines."""

from dataclasses import dataclass

import numpy as np
import scipy

#: Pieces of fewer pixels are noise, unless there are no others.
_MIN_PIECE = 5


@dataclass(frozen=True)
class Phase:
    """The true pixels of a plane. Areas are shares of the plane."""

    area: float
    #: The number of its face-connected pieces, without specks.
    pieces: int
    #: The number of its pieces if corners join too, as they do along a thin line.
    networks: int
    #: The share of the plane's border that belongs to the one piece that has most of it.
    border_share: float
    #: The area of all its other pieces.
    enclosed: float
    #: In pixels: the width of a line with its area and its perimeter.
    width: float

    @classmethod
    def of(cls, plane: np.ndarray) -> "Phase":
        pieces, count = scipy.ndimage.label(plane)
        if not count:
            return cls(0, 0, 0, 0, 0, 0)
        sizes = np.bincount(pieces.ravel())[1:]
        border = np.concatenate([pieces[0], pieces[-1], pieces[:, 0], pieces[:, -1]])
        on_border = np.bincount(border, minlength=count + 1)[1:]
        outermost = sizes[on_border.argmax()] if on_border.any() else 0
        perimeter = np.count_nonzero(plane[1:] != plane[:-1]) + np.count_nonzero(plane[:, 1:] != plane[:, :-1])
        return cls(
            area=sizes.sum() / plane.size,
            pieces=int((sizes >= _MIN_PIECE).sum()) or count,
            networks=scipy.ndimage.label(plane, np.ones((3, 3)))[1],
            border_share=on_border.max() / border.size,
            enclosed=(sizes.sum() - outermost) / plane.size,
            width=2 * sizes.sum() / max(perimeter, 1),
        )
