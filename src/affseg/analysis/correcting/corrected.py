"""A segmentation with its edits applied. It depends on them alone, so leaving out the last is an exact undo."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from affseg.analysis.correcting.journal import Edit, Filters, Verdict
from affseg.analysis.correcting.patches import Patched
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.inference.result import Segmentation, apply_lut
from affseg.store.image import ImageSpec, Labels

#: The verdicts on objects that the user has looked at and wants.
APPROVED = (Verdict.CORRECTED, Verdict.CONFIRMED)
_REMOVED = (Verdict.DELETED, Verdict.LEFT_OVER)


class Corrected:
    """A segmentation after some edits: immutable, so thread-safe. Boxes and points are in the voxels of `objects`.

    Making one reads no voxel, and takes a few passes over arrays that have one element for each fragment.
    """

    def __init__(self, segmentation: Segmentation, unedited: np.ndarray, edits: Sequence[Edit]) -> None:
        """`unedited` is the fragment-to-object lookup table (LUT) before any edit."""
        start = max((number for number, edit in enumerate(edits) if edit.starts_over), default=0)
        self.segmentation = segmentation
        self._unedited = unedited
        self.edits = tuple(edits[start:])
        self.patches = [patch for edit in self.edits for patch in edit.patches]
        self.verdicts = {label: verdict for edit in self.edits for label, verdict in edit.verdicts.items()}
        self.filters = next((edit.filters for edit in reversed(self.edits) if edit.filters), Filters())
        self.answered = frozenset(edit.answers for edit in self.edits if edit.answers)
        self.box = Box.of_shape(segmentation.box.shape)
        self.ndim = len(self.box.shape)
        self.objects_fill = segmentation.settings.data.objects_fill
        #: The id of the first patch.
        self.first_patch = len(unedited)
        #: An id that no object has, hidden ones included.
        self.unused_id = max(int(unedited.max()), *self.verdicts, 0) + 1

        self._patch_rows = self._stack_rows([edit.patch_rows for edit in self.edits])
        self._covered = np.array([fragment for edit in self.edits for fragment in edit.covered], np.int64)
        self._covered_rows = self._stack_rows([edit.covered_rows for edit in self.edits])
        #: The voxels of each fragment that no patch covers.
        self.fragment_sizes = self._fragment_column(segmentation.graph.sizes, 0)
        #: The object of each fragment, hidden ones included.
        self.owners = np.concatenate([unedited, np.zeros(len(self.patches), np.uint32)])
        fragments, owners = np.hstack([np.empty((2, 0), np.int64), *(edit.assignments for edit in self.edits)])
        self.owners[fragments] = owners
        self.owners[self.fragment_sizes == 0] = 0

        sizes = np.bincount(self.owners, self.fragment_sizes, self.unused_id).astype(np.int64)
        is_visible = self._visible(sizes)
        #: The voxels of each object, by its id; 0 if there is none.
        self.sizes = sizes * is_visible
        #: The LUT: the object of each fragment; 0 for those that are deleted or hidden by a filter.
        self.lut = self.owners * is_visible[self.owners]
        self.count = int(np.count_nonzero(self.sizes))
        #: How many objects the filters hide.
        self.filtered = int(np.count_nonzero(np.delete(sizes, [0, *self.with_verdict(*_REMOVED)]))) - self.count

    @cached_property
    def fragments(self) -> Labels:
        """The stored fragments with the patches on top."""
        stored = self.segmentation.fragments
        sample, start, stop = np.split(self._patch_rows[:, 1:], [1, 1 + self.ndim], axis=1)
        bounds = np.stack([np.hstack([sample, start]), np.hstack([sample + 1, stop])], 1)[..., -stored.array.ndim :]

        def patched(level: Any) -> Patched:
            step = 2 ** np.round(np.log2(np.divide(stored.array.shape, level.shape))).astype(int)
            return Patched(level, self.patches, bounds, self.first_patch, tuple(step.tolist()))

        levels = [patched(level) for level in stored.coarser_levels]
        return Labels(replace(stored, array=patched(stored.array), coarser_levels=levels), ImageSpec())

    @cached_property
    def objects(self) -> Labels:
        return Labels(apply_lut(self.fragments.stored, self.lut), ImageSpec())

    @cached_property
    def fragment_boxes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each fragment's sample (n,), and the start and stop (n, axes) of a box that contains it."""
        boxes = self.segmentation.fragment_boxes
        return (
            self._fragment_column(boxes.samples, 1),
            self._fragment_column(boxes.starts, slice(2, 2 + self.ndim)),
            self._fragment_column(boxes.stops, slice(2 + self.ndim, None)),
        )

    @cached_property
    def settled(self) -> np.ndarray:
        """The fragments that the user has confirmed, removed or repainted, so that their graph edges are moot."""
        is_settled = np.isin(self.owners, self.with_verdict(Verdict.CONFIRMED, *_REMOVED))
        is_settled[self.first_patch :] = is_settled[self._covered] = True
        return np.flatnonzero(is_settled)

    @property
    def has_corrections(self) -> bool:
        """False once every correction has been undone or discarded."""
        return bool(self.verdicts or self.filtered)

    def with_edit(self, edit: Edit) -> Corrected:
        return Corrected(self.segmentation, self._unedited, (*self.edits, edit))

    def with_verdict(self, *verdicts: Verdict) -> list[int]:
        return [label for label, verdict in self.verdicts.items() if verdict in verdicts]

    def has(self, label: int) -> bool:
        return 0 < label < len(self.sizes) and bool(self.sizes[label])

    def members(self, label: int) -> np.ndarray:
        """The fragments of an object."""
        return np.flatnonzero(self.owners == label)

    def locate(self, label: int) -> tuple[int, Box]:
        """The sample of an object, and a box around it."""
        members = self.members(label)
        if not (label and len(members)):
            raise InputError(f"There is no object {label}. Click on one.")
        return self.locate_fragments(members)

    def locate_fragments(self, fragments: np.ndarray) -> tuple[int, Box]:
        samples, starts, stops = (column[fragments] for column in self.fragment_boxes)
        return int(samples[0]), Box(tuple(starts.min(0).tolist()), tuple(stops.max(0).tolist()))

    def tiles_of(self, fragments: np.ndarray, grid: Sequence[int]) -> list[tuple[int, Box]]:
        """The samples and cells of `grid` that hold these fragments: for a neuron, far less than its box."""
        samples, starts, stops = (column[fragments] for column in self.fragment_boxes)
        spans = np.unique(np.column_stack([samples, starts // grid * grid, -(-stops // grid) * grid]), axis=0).tolist()
        boxes = [(sample, Box(tuple(span[: self.ndim]), tuple(span[self.ndim :]))) for sample, *span in spans]
        return sorted({(sample, tile) for sample, box in boxes for tile in (box & self.box).tiles(grid)})

    def fragment_at(self, sample: int, point: Sequence[int]) -> int:
        """The fragment at a voxel; 0 on the background, and outside the image."""
        return int(self.fragments.read(Box.of_voxel(point), sample).item()) if self.box.contains(point) else 0

    def object_at(self, sample: int, point: Sequence[int]) -> int:
        return int(self.lut[self.fragment_at(sample, point)])

    def patched_since(self, older: Corrected) -> list[tuple[int, Box]] | None:
        """The samples and boxes in which `fragments` differ from those of `older`; None if all of them do."""
        if older.segmentation.fragments is not self.segmentation.fragments:
            return None
        both = zip(self.patches, older.patches, strict=False)
        shared = next((n for n, (a, b) in enumerate(both) if a is not b), min(len(self.patches), len(older.patches)))
        return [(patch.sample, patch.box) for patch in (*self.patches[shared:], *older.patches[shared:])]

    def _stack_rows(self, rows: list[np.ndarray]) -> np.ndarray:
        return np.vstack([np.empty((0, 2 + 2 * self.ndim), np.int64), *(part for part in rows if len(part))])

    def _fragment_column(self, stored: np.ndarray, column: int | slice) -> np.ndarray:
        """One property of all fragments: the `stored` ones, then the patches, less what later patches cover."""
        values = np.concatenate([stored, self._patch_rows[:, column].astype(stored.dtype)])
        values[self._covered] = self._covered_rows[:, column]
        return values

    def _visible(self, sizes: np.ndarray) -> np.ndarray:
        filters = self.filters
        is_visible = (sizes >= filters.smallest) & (sizes <= (filters.largest or np.inf))
        is_visible[self.with_verdict(*APPROVED)] = True
        if filters.at_border:
            _, starts, stops = self.fragment_boxes
            is_visible[self.owners[((starts == 0) | (stops == self.box.stop)).any(1)]] = False
        is_visible[[0, *self.with_verdict(*_REMOVED)]] = False
        return is_visible
