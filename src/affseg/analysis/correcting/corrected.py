"""A segmentation as it is after some edits. It follows from them alone, so leaving out the last is an exact undo."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from affseg.analysis.correcting.journal import Edit, Filters, Verdict
from affseg.analysis.correcting.patches import Patched
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.inference.lazy_ids import looked_up
from affseg.store.image import ImageSpec, Labels

if TYPE_CHECKING:
    from affseg.inference.result import Segmentation

#: The verdicts on objects that the user has looked at and wants.
APPROVED = (Verdict.CORRECTED, Verdict.CONFIRMED)
_GONE = (Verdict.DELETED, Verdict.LEFT_OVER)


class Corrected:
    """Immutable, and so safe in any thread. Boxes and points are in the voxels of `objects`.

    Making one reads no voxel, and takes a few passes over arrays that have one element for each fragment.
    """

    def __init__(self, segmentation: Segmentation, unedited: np.ndarray, edits: Sequence[Edit]) -> None:
        """`unedited` is the object of each fragment that no edit mentions."""
        start = max((number for number, edit in enumerate(edits) if edit.starts_over), default=0)
        self.segmentation, self.edits = segmentation, tuple(edits[start:])
        self.patches = [patch for edit in self.edits for patch in edit.patches]
        self.verdicts = {name: verdict for edit in self.edits for name, verdict in edit.verdicts.items()}
        self.filters = next((edit.filters for edit in reversed(self.edits) if edit.filters), Filters())
        #: The one choice that outlasts starting over.
        self.teaches = next((edit.teaches for edit in reversed(edits) if edit.teaches is not None), True)
        self.answered = frozenset(edit.answers for edit in self.edits if edit.answers)
        self.box = Box.of_shape(segmentation.box.shape)
        #: The id of the first patch.
        self.first_patch = len(unedited)
        #: An id that no object has, hidden ones included.
        self.unused_id = max(int(unedited.max()), *self.verdicts, 0) + 1

        self._patch_rows = self._stacked([edit.patch_rows for edit in self.edits])
        self._covered = np.array([fragment for edit in self.edits for fragment in edit.covered], np.int64)
        self._covered_rows = self._stacked([edit.covered_rows for edit in self.edits])
        #: The voxels of each fragment that no patch covers.
        self.fragment_sizes = self._by_fragment(segmentation.graph.sizes, 0)
        #: The object of each fragment, hidden ones included.
        self.owners = np.concatenate([unedited, np.zeros(len(self.patches), np.uint32)])
        fragments, owners = np.hstack([np.empty((2, 0), np.int64), *(edit.assignments for edit in self.edits)])
        self.owners[fragments] = owners
        self.owners[self.fragment_sizes == 0] = 0

        sizes = np.bincount(self.owners, self.fragment_sizes, self.unused_id).astype(np.int64)
        is_shown = self._shown(sizes)
        #: The voxels of each object, by its id; 0 if there is none.
        self.sizes = sizes * is_shown
        #: The object of each fragment; 0 for those that are deleted or hidden by a filter.
        self.lut = self.owners * is_shown[self.owners]
        self.count = int(np.count_nonzero(self.sizes))
        #: How many objects the filters hide.
        self.filtered = int(np.count_nonzero(np.delete(sizes, [0, *self.with_verdict(*_GONE)]))) - self.count

    @cached_property
    def fragments(self) -> Labels:
        """The stored fragments with the patches on top."""
        stored, ndim = self.segmentation.fragments, len(self.box.shape)
        sample, start, stop = np.split(self._patch_rows[:, 1:], [1, 1 + ndim], axis=1)
        bounds = np.stack([np.hstack([sample, start]), np.hstack([sample + 1, stop])], 1)[..., -stored.array.ndim :]

        def patched(level: Any) -> Patched:
            step = 2 ** np.round(np.log2(np.divide(stored.array.shape, level.shape))).astype(int)
            return Patched(level, self.patches, bounds, self.first_patch, tuple(step.tolist()))

        levels = [patched(level) for level in stored.coarser_levels]
        return Labels(replace(stored, array=patched(stored.array), coarser_levels=levels), ImageSpec())

    @cached_property
    def objects(self) -> Labels:
        return Labels(looked_up(self.fragments.stored, self.lut), ImageSpec())

    @cached_property
    def fragment_boxes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of each fragment: its sample (n,), and the start and stop (n, axes) of a box that is never too small."""
        places, ndim = self.segmentation.places, len(self.box.shape)
        return (
            self._by_fragment(places.samples, 1),
            self._by_fragment(places.starts, slice(2, 2 + ndim)),
            self._by_fragment(places.stops, slice(2 + ndim, None)),
        )

    @cached_property
    def settled(self) -> np.ndarray:
        """The fragments about which the scored graph no longer says anything that the user needs to hear."""
        is_settled = np.isin(self.owners, self.with_verdict(Verdict.CONFIRMED, *_GONE))
        is_settled[self.first_patch :] = is_settled[self._covered] = True
        return np.flatnonzero(is_settled)

    @cached_property
    def approved(self) -> int:
        """How many of the objects the user has corrected or confirmed."""
        return int(np.count_nonzero(self.sizes[self.with_verdict(*APPROVED)]))

    def with_verdict(self, *verdicts: Verdict) -> list[int]:
        return [name for name, verdict in self.verdicts.items() if verdict in verdicts]

    def has(self, name: int) -> bool:
        return 0 < name < len(self.sizes) and bool(self.sizes[name])

    def members(self, name: int) -> np.ndarray:
        """The fragments of an object."""
        return np.flatnonzero(self.owners == name)

    def locate(self, name: int) -> tuple[int, Box]:
        """The sample of an object, and a box around it."""
        if not (name and len(members := self.members(name))):
            raise InputError(f"There is no object {name}. Click on one.")
        return self.locate_fragments(members)

    def locate_fragments(self, fragments: np.ndarray) -> tuple[int, Box]:
        samples, starts, stops = (column[fragments] for column in self.fragment_boxes)
        return int(samples[0]), Box(tuple(starts.min(0).tolist()), tuple(stops.max(0).tolist()))

    def tiles_of(self, fragments: np.ndarray, grid: Sequence[int]) -> list[tuple[int, Box]]:
        """The samples and cells of `grid` that hold these fragments: for a neuron, far less than its box."""
        samples, starts, stops = (column[fragments] for column in self.fragment_boxes)
        spans = np.unique(np.column_stack([samples, starts // grid * grid, -(-stops // grid) * grid]), axis=0).tolist()
        ndim = len(grid)
        boxes = [(span[0], Box(tuple(span[1 : 1 + ndim]), tuple(span[1 + ndim :])) & self.box) for span in spans]
        return sorted({(sample, tile) for sample, box in boxes for tile in box.tiles(grid)})

    def fragment_at(self, sample: int, point: Sequence[int]) -> int:
        """0 on the background, and outside the image."""
        voxel = Box.at(point, (1,) * len(point))
        return int(self.fragments.read(voxel, sample).item()) if (voxel & self.box).size else 0

    def object_at(self, sample: int, point: Sequence[int]) -> int:
        return int(self.lut[self.fragment_at(sample, point)])

    def patched_since(self, older: Corrected) -> list[tuple[int, Box]] | None:
        """The samples and boxes in which `fragments` differ from those of `older`; None if all of them do."""
        if older.segmentation.fragments is not self.segmentation.fragments:
            return None
        both = zip(self.patches, older.patches, strict=False)
        shared = next((n for n, (a, b) in enumerate(both) if a is not b), min(len(self.patches), len(older.patches)))
        return [(patch.sample, patch.box) for patch in (*self.patches[shared:], *older.patches[shared:])]

    def _stacked(self, rows: list[np.ndarray]) -> np.ndarray:
        width = 2 + 2 * len(self.box.shape)
        return np.vstack([np.empty((0, width), np.int64), *(part for part in rows if len(part))])

    def _by_fragment(self, stored: np.ndarray, column: int | slice) -> np.ndarray:
        """A property of the stored fragments and of the patches, as later patches have left it."""
        values = np.concatenate([stored, self._patch_rows[:, column].astype(stored.dtype)])
        values[self._covered] = self._covered_rows[:, column]
        return values

    def _shown(self, sizes: np.ndarray) -> np.ndarray:
        filters = self.filters
        is_shown = (sizes >= filters.smallest) & (sizes <= (filters.largest or np.inf))
        is_shown[self.with_verdict(*APPROVED)] = True
        if filters.at_border:
            _, starts, stops = self.fragment_boxes
            is_shown[self.owners[((starts == 0) | (stops == self.box.stop)).any(1)]] = False
        is_shown[[0, *self.with_verdict(*_GONE)]] = False
        return is_shown
