"""Following an object through a volume, from its outline in one plane.

One plane seldom shows that an object has ended: the blur beyond a nucleus looks like a smaller one, and the next cell
like the same one. So the object is first outlined in two views from the side, which tell how far it reaches.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from affseg.geometry import Box
from affseg.inference.normalise import NormalisedImage
from affseg.inference.outline_network import OutlineNetwork, window_around
from affseg.inference.sections import Chances, Section, mean_of
from affseg.ops.connecting import depth_of, largest_piece
from affseg.ops.prompts import PlanePrompt
from affseg.progress import Monitor

#: The diameters that are tried in a side view, over that of the section, which may be a mere cap of the object.
_SIDE_FACTORS = np.array([0.8, 1.15, 1.6])
#: A chord suggests a flat object, and microscopes draw objects out along z. Side views are squashed to make up for it.
_SQUASH = 0.6
#: The clicks that stand for a chord: so many along it, and one this far beyond each end, in diameters.
_CHORD_CLICKS, _CHORD_MARGIN = 5, 0.13
#: An object reaches a plane where, on average over the side views, it has this share of its greatest width.
_MIN_WIDTH = 0.3
#: A section must share this much of the smaller's area with the one before.
_MIN_OVERLAP = 0.5
#: An object that still has this share of its largest section where the side views lose it has turned out of them.
_ONGOING_AREA = 0.7
#: In diameters of the first section. A gesture follows a neurite or a vessel no further.
_MAX_REACH = 8
_PLANES_AHEAD = 6


@dataclass(frozen=True)
class _SideViews:
    """The object's extent along a plane's two axes, as the side views show it in each of the planes `indices`."""

    indices: range
    corners: np.ndarray  #: (planes, 2, 2): its start and its stop along both, which are equal where a view shows none

    def ahead(self, index: int, step: int) -> Iterator[tuple[int, np.ndarray | None]]:
        """Each plane after `index` that the object reaches, with its box there if both views show it."""
        widths = np.ptp(self.corners, axis=1)
        reaches = (widths / np.maximum(widths.max(0), 1)).mean(1) >= _MIN_WIDTH
        index += step
        while index in self.indices and reaches[row := index - self.indices.start]:
            yield index, self.corners[row] if widths[row].all() else None
            index += step


class _ReadAhead(NormalisedImage):
    """Reads a few planes at once, and keeps them, since a file's chunks would be decoded again for each."""

    def __init__(self, raw: NormalisedImage, normal: int) -> None:
        self.image, self._raw, self._normal = raw.image, raw, normal
        self._kept: tuple[Box, np.ndarray, np.ndarray] | None = None

    def read(self, box: Box, sample: int) -> tuple[np.ndarray, np.ndarray]:
        # A side view, which is thick along the normal, is read only once.
        if box.shape[self._normal] > 1:
            return self._raw.read(box, sample)
        if not self._kept or self._kept[0] & box != box:
            margin = [_PLANES_AHEAD if axis == self._normal else n // 4 for axis, n in enumerate(box.shape)]
            around = box.grow(margin) & self.image.box
            self._kept = around, *self._raw.read(around, sample)
        around, data, valid = self._kept
        return data[:, *box.within(around)], valid[box.within(around)]


def follow(
    network: OutlineNetwork, section: Section, first: Chances, planes: range, monitor: Monitor
) -> dict[int, Chances]:
    """The object's section in each of the `planes` that it reaches, by index, from the `first` one in `section`."""
    assert section.normal is not None
    voxel_size = section.raw.image.voxel_size
    reach = int(_MAX_REACH * section.diameter(first.pixels) * voxel_size[-1] / voxel_size[section.normal]) + 1
    planes = range(max(planes.start, section.index - reach), min(planes.stop, section.index + reach + 1))
    found = {section.index: first}
    first_views = _side_views(network, section, first)
    section = replace(section, raw=_ReadAhead(section.raw, section.normal))
    for step in (-1, 1):
        index, views = section.index, first_views
        while True:
            start = index
            for next_index, box in views.ahead(start, step):
                monitor.check()
                if next_index not in planes:
                    break
                chances = _next_section(network, section.at(next_index), found[index], box)
                if chances is None:
                    break
                index, found[next_index] = next_index, chances
            is_ongoing = found[index].pixels >= _ONGOING_AREA * max(each.pixels for each in found.values())
            if index == start or index + step not in planes or not is_ongoing:
                break
            views = _side_views(network, section.at(index), found[index])
    return found


def _side_views(network: OutlineNetwork, section: Section, chances: Chances) -> _SideViews:
    """Outline the object in the two planes that cross `section` at the deepest point of its outline there."""
    assert section.normal is not None
    depth = depth_of(chances.mask, section.spacing)
    deepest = np.unravel_index(depth.argmax(), depth.shape)
    diameter = section.diameter(chances.pixels)
    views = []
    for along, across in ((0, 1), (1, 0)):
        side = section.at(chances.box.start[across] + int(deepest[across]), normal=section.axes[across])
        line = chances.mask.take(deepest[across], across)
        chord = np.flatnonzero(largest_piece(line, np.arange(len(line)) == deepest[along])) + chances.box.start[along]
        is_transposed = side.axes[0] != section.normal
        margin = max(_CHORD_MARGIN * diameter / section.spacing[along], 1)
        prompt = _chord_prompt(section.index, chord[0], chord[-1] + 1, margin, is_transposed=is_transposed)
        side = replace(side, squash=(1, _SQUASH) if is_transposed else (_SQUASH, 1))
        seen = network.over_scales(side, prompt, diameter * _SIDE_FACTORS, diameter)
        mask, (plane, offset) = largest_piece(seen.mask), seen.box.start
        views.append((mask.T, offset, plane) if is_transposed else (mask, plane, offset))
    indices = range(min(plane for _, plane, _ in views), max(plane + len(mask) for mask, plane, _ in views))
    corners = np.zeros((len(indices), 2, 2))
    for along, (mask, plane, offset) in enumerate(views):
        for row in np.flatnonzero(mask.any(1)):
            corners[plane + row - indices.start, :, along] = np.flatnonzero(mask[row])[[0, -1]] + [offset, offset + 1]
    return _SideViews(indices, corners)


def _chord_prompt(index: int, start: float, stop: float, margin: float, *, is_transposed: bool) -> PlanePrompt:
    """Clicks which say that the object spans `start` to `stop` in row `index`, or if transposed, in that column."""
    inset = min(margin / 2, (stop - start) / 2)
    columns = [*np.linspace(start + inset, stop - inset, _CHORD_CLICKS), start - margin, stop + margin]
    clicks = np.array([(column, index + 0.5) if is_transposed else (index + 0.5, column) for column in columns])
    return PlanePrompt(clicks[:_CHORD_CLICKS], clicks[_CHORD_CLICKS:])


def _next_section(
    network: OutlineNetwork, section: Section, previous: Chances, box: np.ndarray | None
) -> Chances | None:
    """The section that continues the `previous` one, and fills about the side views' `box`; None if there is none."""
    assert previous.bounds
    corners = [previous.bounds.start, previous.bounds.stop]
    window = window_around(section, corners, section.diameter(previous.pixels))
    chances = network.predict(section, window, PlanePrompt(), previous)
    if box is not None:
        chances = mean_of([chances, network.predict(section, window, PlanePrompt(box=box))], [1, 1])
    before = previous.mask_on(chances.box)
    piece = largest_piece(chances.mask, before)
    shared = np.count_nonzero(piece & before)
    if not shared or shared < _MIN_OVERLAP * min(int(piece.sum()), previous.pixels):
        return None
    return chances.only(piece)
