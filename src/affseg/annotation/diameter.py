"""The diameter of the labelled objects, by which a model is fitted to another magnification."""

import collections

import numpy as np

from affseg.annotation.survey import BlockKey, Survey

#: Of a volume's labels, at most this many blocks are read again.
_MAX_BLOCKS = 48


class DiameterGauge:
    """Measures the objects of a `Survey`, and after an edit reads again only the blocks that have changed."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._sections: dict[BlockKey, tuple[int, dict[tuple[int, ...], int]]] = {}

    def diameter(self) -> float:
        """The diameter in pixels of a disc with the median object's area. In a volume, its widest plane counts."""
        areas = self._survey.object_sizes() if len(self._survey.grid) == 2 else self._widest_areas()
        return float(2 * np.sqrt(np.median(areas) / np.pi))

    def _widest_areas(self) -> np.ndarray:
        keys = sorted(key for key, block in self._survey.blocks.items() if len(block.ids))
        sections: collections.Counter[tuple[int, ...]] = collections.Counter()
        # Blocks that follow one another hold whole objects, where a scattered choice would cut them.
        for key in keys[:_MAX_BLOCKS]:
            sections.update(self._sections_in(key))
        if self._survey.facts().single_planes:
            # Ids on separately painted planes are never compared.
            return np.array(list(sections.values()))
        widest: dict[tuple[int, ...], int] = {}
        for (*identity, _), area in sections.items():
            widest[tuple(identity)] = max(area, widest.get(tuple(identity), 0))
        return np.array(list(widest.values()))

    def _sections_in(self, key: BlockKey) -> dict[tuple[int, ...], int]:
        """The pixels in a block of each (pair, sample, object, plane)."""
        number, sample, cell = key
        checksum = self._survey.blocks[key].checksum
        if key not in self._sections or self._sections[key][0] != checksum:
            pair = self._survey.pairs[number]
            areas: dict[tuple[int, ...], int] = {}
            for z, plane in enumerate(pair.read_codes(cell & pair.raw.box, sample), cell.start[0]):
                for code, area in zip(*np.unique(plane[plane > 0], return_counts=True), strict=True):
                    areas[number, sample, int(code), z] = int(area)
            self._sections[key] = checksum, areas
        return self._sections[key][1]
