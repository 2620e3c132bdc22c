"""Laying the user's pinned labels over a segmentation, so that a gesture holds whatever the network predicts.

The outcome depends on the labels and the segmentation alone. Nothing of it is stored, and undo changes only the labels.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.journal import Edit, Verdict
from affseg.analysis.correcting.patches import Extent, Patch
from affseg.annotation.painting import Known, Painting
from affseg.geometry import Box
from affseg.inference.segment import evidence_of
from affseg.ops.certainty import look_alikes
from affseg.ops.labels import bounding_boxes
from affseg.progress import NO_MONITOR, Monitor

#: A predicted object of which less than this share lies outside the labels is only another outline of them.
MIN_REMAINING_SHARE = 0.25
#: The share of a predicted object that background must cover to remove it. Less only trims it.
_REJECTED_SHARE = 0.3
#: The same in a volume, where background is marked on single planes: a share of the object's mean section.
_REJECTED_SECTION_SHARE = 0.7


@dataclass
class _Tile:
    """The pinned voxels of one tile of the painting. `sample` and `box` are in the voxels of the segmentation."""

    revision: int
    sample: int
    box: Box
    #: (n, 4): a fragment, a painted id or 0 for background, the voxels that they share, and those of a section.
    overlaps: np.ndarray
    #: The box around each painted id.
    boxes: dict[int, Box]
    #: Each painted id's voxels, without those of the `whole` fragments, which need no patch.
    patches: list[tuple[int, Patch]] = field(default_factory=list)
    whole: list[int] | None = None


class LabelOverlay:
    """Applies one painting to one segmentation after another, and reads only the tiles that have changed."""

    def __init__(self, painting: Painting, *, drops_look_alikes: bool = True) -> None:
        self.painting, self._drops_look_alikes = painting, drops_look_alikes
        #: How many objects the last `apply` dropped for looking like ones that the user has removed.
        self.look_alikes = 0
        self._tiles: dict[tuple[int, Box], _Tile] = {}
        self._base: Corrected | None = None
        self._result: Corrected | None = None

    def apply(self, base: Corrected, monitor: Monitor = NO_MONITOR) -> Corrected:
        """`base` with each pinned object in the place of those that it covers, and without objects on background."""
        if self._base is None or base.patched_since(self._base) != []:
            self._tiles.clear()
        if base is not self._base:
            self._base, self._result = base, None
        self._read_changed_tiles(base, monitor)
        if self._result is None:
            tiles = [tile for tile in self._tiles.values() if len(tile.overlaps)]
            self.look_alikes = 0
            self._result = base.with_edit(self._edit_for(base, tiles, monitor)) if tiles else base
        return self._result

    def _read_changed_tiles(self, base: Corrected, monitor: Monitor) -> None:
        segmentation = base.segmentation
        changed = [
            (key, revision)
            for key, revision in self.painting.revisions().items()
            if key not in self._tiles or self._tiles[key].revision != revision
            if segmentation.sample in (None, key[0]) and (key[1] & segmentation.box).size
        ]
        for done, ((sample, tile), revision) in enumerate(changed):
            monitor.progress("Applying your labels", done, len(changed))
            box = (tile & segmentation.box).shift(-a for a in segmentation.box.start)
            fresh = self._count_overlaps(base, revision, sample - (segmentation.sample or 0), box)
            # The tile goes last, so that the patches of the others keep their ids, and need not be measured again.
            self._tiles.pop((sample, tile), None)
            self._tiles[sample, tile] = fresh
            self._result = None

    def _read_labels(self, base: Corrected, sample: int, box: Box) -> tuple[np.ndarray, np.ndarray]:
        segmentation = base.segmentation
        return self.painting.read(box.shift(segmentation.box.start), sample + (segmentation.sample or 0))

    def _count_overlaps(self, base: Corrected, revision: int, sample: int, box: Box) -> _Tile:
        ids, known = self._read_labels(base, sample, box)
        is_pinned = known >= Known.PINNED
        if not is_pinned.any():
            return _Tile(revision, sample, box, np.empty((0, 4), np.int64), {})
        fragments = base.fragments.read(box, sample).astype(np.int64)
        is_pinned &= (ids > 0) | (fragments > 0)
        keys, inverse = np.unique(fragments[is_pinned] << 32 | ids[is_pinned], return_inverse=True)
        sections = np.bincount(inverse, known[is_pinned] == Known.SECTION, len(keys))
        overlaps = np.column_stack([keys >> 32, keys & 0xFFFFFFFF, np.bincount(inverse), sections]).astype(np.int64)
        boxes = {label: part.shift(box.start) for label, part in _label_boxes(ids, is_pinned)}
        return _Tile(revision, sample, box, overlaps, boxes)

    def _cut_patches(self, base: Corrected, tile: _Tile, is_whole: np.ndarray) -> None:
        touched = tile.overlaps[:, 0]
        whole = touched[is_whole[touched]].tolist()
        if whole == tile.whole:
            return
        ids, known = self._read_labels(base, tile.sample, tile.box)
        fragments = base.fragments.read(tile.box, tile.sample)
        is_patched = (known >= Known.PINNED) & ((ids > 0) | (fragments > 0)) & ~is_whole[fragments]
        tile.patches = [
            (label, patch)
            for label, part in _label_boxes(ids, is_patched)
            for mask in [is_patched[part.slices] & (ids[part.slices] == label)]
            for patch in Patch.cut_from(mask, part.shift(tile.box.start), tile.sample)
        ]
        tile.whole = whole

    def _edit_for(self, base: Corrected, tiles: list[_Tile], monitor: Monitor) -> Edit:
        matching = _Matching(base, tiles, drops_look_alikes=self._drops_look_alikes)
        self.look_alikes = len(matching.look_alikes)
        for tile in tiles:
            monitor.check()
            self._cut_patches(base, tile, matching.is_whole)
        patches = [entry for tile in tiles for entry in tile.patches]
        moved = np.flatnonzero(matching.owners != base.owners)
        samples, starts, stops = base.fragment_boxes
        covered = {
            fragment: Extent.model_construct(
                sample=int(samples[fragment]),
                box=Box(tuple(starts[fragment].tolist()), tuple(stops[fragment].tolist())),
                size=int(base.fragment_sizes[fragment] - matching.taken[fragment]),
            )
            for fragment in np.flatnonzero((matching.taken > 0) & ~matching.is_whole).tolist()
        }
        # Validation is for edits that come from a file, and would take longer than all the rest.
        return Edit.model_construct(
            name="labels",
            patches=tuple(patch for _, patch in patches),
            covered=covered,
            fragments=(*moved.tolist(), *range(len(base.owners), len(base.owners) + len(patches))),
            owners=(*matching.owners[moved].tolist(), *(matching.objects[label] for label, _ in patches)),
            verdicts=matching.verdicts,
        )


class _Matching:
    """What becomes of each predicted fragment, and which object each painted id is. It reads no voxel."""

    def __init__(self, base: Corrected, tiles: list[_Tile], *, drops_look_alikes: bool) -> None:
        self._base = base
        rows = np.concatenate([tile.overlaps for tile in tiles])
        pairs, inverse = np.unique(rows[:, :2], axis=0, return_inverse=True)
        fragments, labels = pairs.T
        voxels, section_voxels = (np.bincount(inverse.ravel(), column).astype(np.int64) for column in rows[:, 2:].T)
        fills_fragment = (fragments > 0) & (voxels == base.fragment_sizes[fragments])
        #: For each fragment: its pinned voxels, and whether one painted id, or the background, has all of it.
        self.taken = np.bincount(fragments, voxels * (fragments > 0), len(base.owners))
        self.is_whole = np.zeros(len(base.owners), bool)
        self.is_whole[fragments[fills_fragment]] = True

        self._sizes = np.bincount(base.owners, base.fragment_sizes, base.unused_id)
        self._painted_sizes, self._section_sizes = Counter[int](), Counter[int]()
        #: The voxels that a painted id, or 0 for the background, shares with a predicted object.
        self._shared = Counter[tuple[int, int]]()
        for label, owner, count, in_section in np.column_stack(
            [labels, base.owners[fragments], voxels, section_voxels]
        ).tolist():
            self._painted_sizes[label] += count
            self._section_sizes[label] += in_section
            if owner:
                self._shared[label, owner] += count

        left_over = base.unused_id
        #: The object that each painted id becomes.
        self.objects = self._continued_sections(tiles)
        self.verdicts = dict.fromkeys(self.objects.values(), Verdict.CORRECTED)
        is_sliver = self._slivers() & ~np.isin(base.owners, list(self.objects.values()))
        rejected = self._rejected()
        self.look_alikes = self._look_alikes(rejected) if drops_look_alikes else []
        self.verdicts |= dict.fromkeys([*rejected, *self.look_alikes], Verdict.DELETED) | {left_over: Verdict.LEFT_OVER}
        is_rejected = np.isin(base.owners, rejected)
        self.owners = np.where(is_sliver & ~is_rejected, left_over, base.owners)
        self._number_objects(first_unused=left_over + 1)
        self.objects[0] = left_over
        fills_fragment &= ~is_rejected[fragments]
        self.owners[fragments[fills_fragment]] = [self.objects[label] for label in labels[fills_fragment].tolist()]

    @property
    def _is_volume(self) -> bool:
        return self._base.ndim == 3 and min(self._base.box.shape) > 1

    def _continued_sections(self, tiles: list[_Tile]) -> dict[int, int]:
        """For each painted section that lies mostly in a predicted 3D object, that object. It has one on a plane."""
        if not self._is_volume:
            return {}
        boxes: dict[int, Box] = {}
        for tile in tiles:
            boxes |= {label: box | boxes.get(label, box) for label, box in tile.boxes.items()}
        objects: dict[int, int] = {}
        sections: dict[int, list[Box]] = defaultdict(list)
        for (label, owner), count in self._shared.most_common():
            size, box = self._painted_sizes[label], boxes[label]
            is_section_of_it = label and 2 * self._section_sizes[label] > size and 2 * count > size
            shares_plane = any(
                other.start[0] < box.stop[0] and box.start[0] < other.stop[0] for other in sections[owner]
            )
            if is_section_of_it and not shares_plane:
                objects[label] = owner
                sections[owner].append(box)
        return objects

    def _slivers(self) -> np.ndarray:
        """For each fragment, whether what is left of it is only a rim around the labels."""
        base = self._base
        is_sliver = 2 * self.taken > base.fragment_sizes
        remaining = np.bincount(base.owners, (base.fragment_sizes - self.taken) * ~is_sliver, base.unused_id)
        least = np.maximum(MIN_REMAINING_SHARE * self._sizes, base.segmentation.settings.segment.min_size)
        is_used_up = (remaining < least) & (remaining < self._sizes)
        return (is_sliver | is_used_up[base.owners]) & (base.owners > 0)

    def _rejected(self) -> list[int]:
        """The predicted objects that the user has marked as background, and of which they have painted nothing."""
        painted = {owner for label, owner in self._shared if label}
        marked = {owner: count for (label, owner), count in self._shared.items() if not label and owner not in painted}
        if not self._is_volume:
            return [owner for owner, count in marked.items() if count > _REJECTED_SHARE * self._sizes[owner]]
        sections = {owner: self._sizes[owner] / self._base.locate(owner)[1].shape[0] for owner in marked}
        return [owner for owner, count in marked.items() if count > _REJECTED_SECTION_SHARE * sections[owner]]

    def _look_alikes(self, rejected: list[int]) -> list[int]:
        base, segmentation = self._base, self._base.segmentation
        owners = base.owners[: base.first_patch]
        if not rejected or (evidence := evidence_of(segmentation.graph, owners, segmentation.settings)) is None:
            return []
        kept = {owner for (label, owner), count in self._shared.items() if label and 2 * count > self._sizes[owner]}
        candidates = np.unique(owners[owners > 0])
        is_alike = look_alikes(evidence[candidates], np.isin(candidates, rejected), np.isin(candidates, list(kept)))
        decided = {owner for _, owner in self._shared} | base.verdicts.keys()
        return [owner for owner in candidates[is_alike].tolist() if owner not in decided]

    def _number_objects(self, first_unused: int) -> None:
        """A painted object inherits the id of the predicted one that it replaces, so that its colour and row stay."""
        in_use = set(np.unique(self.owners[self.taken < self._base.fragment_sizes]).tolist()) | {*self.objects.values()}
        for (label, owner), count in self._shared.most_common():
            if label and label not in self.objects and owner not in in_use:
                is_unchanged = count == self._sizes[owner] == self._painted_sizes[label]
                self.objects[label] = owner
                self.verdicts[owner] = Verdict.CONFIRMED if is_unchanged else Verdict.CORRECTED
                in_use.add(owner)
        for number, label in enumerate(sorted(self._painted_sizes.keys() - {0, *self.objects}), first_unused):
            self.objects[label] = number
            self.verdicts[number] = Verdict.CORRECTED


def _label_boxes(ids: np.ndarray, mask: np.ndarray) -> list[tuple[int, Box]]:
    """Each id, 0 included, that occurs within `mask`, and its box there."""
    labels, inverse = np.unique(ids[mask], return_inverse=True)
    # Small numbers, since finding boxes takes memory by the largest.
    numbers = np.zeros(ids.shape, np.int32)
    numbers[mask] = inverse + 1
    return [(int(labels[number - 1]), box) for number, box in bounding_boxes(numbers)]
