"""The gestures of the tools. Each looks at the objects on screen, live or finished, and writes pinned labels."""

import contextlib
import functools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from affseg.analysis.correcting import edits, seeded
from affseg.analysis.correcting.corrected import APPROVED, Corrected
from affseg.analysis.correcting.journal import Edit, Verdict
from affseg.analysis.correcting.patches import box_of_points
from affseg.annotation.label_edit import LabelEdit
from affseg.annotation.painting import Known
from affseg.errors import InputError
from affseg.geometry import Box, Shape
from affseg.ops.labels import box_around
from affseg.progress import NO_MONITOR, Monitor

#: A stroke is a loop if its ends are nearer than this share of its extent, and it encloses more than its own rim.
_LOOP_GAP = 0.4
_NO_OUTLINES = "There are no outlines here yet. Wait for them, or zoom in."


class CutOff(InputError):
    """The object goes on beyond the outlined part of the image, so its edge there would be learned as a real one."""

    def __init__(self) -> None:
        super().__init__("This object reaches beyond the outlined part. Zoom out or move until all of it is in view.")


@dataclass(frozen=True)
class Stroke:
    """A drag on one plane. `path` has no gaps; `radii` are the brush's, in voxels, and 0 across the plane."""

    sample: int
    path: tuple[Shape, ...]
    radii: tuple[float, ...]


@dataclass(frozen=True)
class _Voxels:
    """The voxels of an object on screen, without those of labels that are not pinned."""

    sample: int
    #: Masks, each with its box in the image.
    parts: list[tuple[np.ndarray, Box]]
    #: How many of them each pinned id has, and 0 for those that have none.
    painted: Counter[int]

    @property
    def box(self) -> Box:
        return _enclosing([box for _, box in self.parts])


class Labeller:
    """Carries out one gesture on one image. Samples, points and boxes are the image's."""

    def __init__(self, edit: LabelEdit, objects: Callable[[], Corrected | None], monitor: Monitor = NO_MONITOR) -> None:
        """`objects` gives the objects on screen, with the labels as they are at the time of the call."""
        self._edit, self._objects, self._monitor = edit, objects, monitor
        self.painting = edit.painting
        self._image = edit.painting.pair.raw

    def add_outline(self, mask: np.ndarray, box: Box, sample: int) -> int:
        """Label the object that a model has outlined, where no other is labelled, and return its id."""
        label = self._edit.new_id(is_predicted=True)
        is_free = self.painting.read(box, sample)[0] == 0
        self._edit.write(mask & is_free, box, sample, label, self._known_for(box))
        return label

    def remove_labelled(self, label: int, sample: int, near: Box) -> None:
        """Take a painted object away, so that nothing is known where it was."""
        self._relabel(label, sample, self.painting.boxes_of(label, sample, near), 0, Known.NO)

    def confirm(self, sample: int, box: Box) -> None:
        """The object at a single voxel is right; or all those whose middles lie in a larger `box`."""
        self._pin_labelled(sample, box)
        if box.size == 1:
            objects, (label,) = self._objects_at(sample, [box.start])
            self._write_object(objects, label, set())
            return
        objects = self._require_objects(sample, box, wholly=False)
        for label in self._labels_in(objects, sample, box):
            centre = objects.locate(label)[1].shift(objects.segmentation.box.start).centre
            if box.contains(np.where(np.equal(box.shape, 1), box.start, centre)):
                self._write_unless_cut_off(objects, label)

    def reject(self, sample: int, point: Shape) -> None:
        """The object at `point` is background."""
        objects, (label,) = self._objects_at(sample, [point])
        self._write_background(objects, label)

    def merge(self, sample: int, points: Sequence[Shape]) -> None:
        objects, labels = self._objects_at(sample, points)
        self.carry_out(objects, edits.merge(objects, labels))

    def split(self, sample: int, points: Sequence[Shape]) -> None:
        objects, _ = self._objects_at(sample, points)
        places = [_in_objects(objects, sample, Box.of_voxel(point)) for point in points]
        self.carry_out(objects, seeded.split(objects, places[0][0], [box.start for _, box in places]))

    def carry_out(self, objects: Corrected, edit: Edit) -> None:
        """Write what `edit` would make of `objects` as labels."""
        edited = objects.with_edit(edit)
        labels = [label for label in edit.verdicts if label in edited.owners]
        used_ids: set[int] = set()
        # The largest part of a split keeps the painted id.
        for label in sorted(labels, key=lambda label: -edited.sizes[label]):
            if edit.verdicts[label] in APPROVED:
                self._write_object(edited, label, used_ids, absorbs=len(labels) == 1)
            elif edit.verdicts[label] is Verdict.DELETED:
                self._write_background(edited, label)

    def brush(self, stroke: Stroke, *, continuing: int = 0) -> int:
        """Paint, and return the object's id. A loop is filled, and is a new object unless it starts in a painted one.

        Any other stroke extends the object that it starts in, painted or predicted. `continuing` overrules that.
        """
        sample, start = stroke.sample, Box.of_voxel(stroke.path[0])
        label = continuing or self.painted_id(sample, start)
        if loop := _filled_loop(stroke, self._image.box):
            mask, box = loop
            ids = self.painting.read(box, sample)[0]
            # Starting on the rim of a neighbour is a slip of the hand.
            if not (continuing or 4 * np.count_nonzero(ids[mask] == label) > mask.sum()):
                label = 0
            mask &= (ids == 0) | (ids == label)
        else:
            mask, box = edits.stroke_mask(np.array(stroke.path), stroke.radii, self._image.box)
            label = label or self._adopt_predicted(sample, start)
        if label:
            self._pin_labelled(sample, box, only=label)
        label = label or self._id_on_next_plane(mask, box, sample) or self._edit.new_id(is_predicted=False)
        self._edit.write(mask, box, sample, label, self._known_for(box))
        if loop:
            self.painting.finish_object()
        return label

    def erase(self, stroke: Stroke) -> None:
        """Take labels away, so that nothing is known there. A stroke that meets none trims predicted objects."""
        mask, box = edits.stroke_mask(np.array(stroke.path), stroke.radii, self._image.box)
        ids, known = self.painting.read(box, stroke.sample)
        is_drawn = mask & ((ids > 0) | ((known != Known.NO) & (known != Known.IMPLIED)))
        if is_drawn.any():
            self._edit.write(is_drawn, box, stroke.sample, 0, Known.NO)
            return
        objects = self._require_objects(stroke.sample, box, wholly=False)
        path = np.subtract(stroke.path, objects.segmentation.box.start)
        sample = _in_objects(objects, stroke.sample, box)[0]
        self.carry_out(objects, edits.stroke(objects, 0, path, stroke.radii, sample))

    def mark_background(self, stroke: Stroke) -> None:
        """Brush background, or fill a loop with it. Painted objects are spared."""
        bounds = self._image.box
        mask, box = _filled_loop(stroke, bounds) or edits.stroke_mask(np.array(stroke.path), stroke.radii, bounds)
        is_free = self.painting.read(box, stroke.sample)[0] == 0
        self._edit.write(mask & is_free, box, stroke.sample, 0, Known.PINNED)

    def complete(self, sample: int, box: Box) -> None:
        """All objects that reach into `box` are right, and the rest of it is background."""
        self._pin_labelled(sample, box)
        is_undecided = np.zeros(box.shape, bool)
        if self._objects():
            objects = self._require_objects(sample, box, wholly=True)
            own_sample, own_box = _in_objects(objects, sample, box)
            owners = objects.owners[objects.fragments.read(own_box, own_sample)]
            for label in self._labels_in(objects, sample, box):
                self._write_unless_cut_off(objects, label)
            # Those that were cut off, or that a filter hides, are objects all the same.
            is_undecided = (owners > 0) & ~np.isin(owners, objects.with_verdict(Verdict.DELETED, Verdict.LEFT_OVER))
        is_free = self.painting.read(box, sample)[0] == 0
        self._edit.write(is_free & ~is_undecided, box, sample, 0, Known.PINNED)

    def unpin_all(self) -> None:
        """Let the labels go on teaching, but no longer overrule the network."""
        for sample, tile in self.painting.revisions():
            self._monitor.check()
            ids, known = self.painting.read(tile, sample)
            self._edit.write(known >= Known.PINNED, tile, sample, ids, np.where(ids > 0, Known.NO, Known.MARKED))

    def objects_over(self, sample: int, box: Box) -> Corrected:
        """The objects on screen, whose outlined part must hold all of `box`."""
        return self._require_objects(sample, box, wholly=True)

    def _require_objects(self, sample: int, box: Box, *, wholly: bool) -> Corrected:
        objects = self._objects()
        if objects is None or objects.segmentation.sample not in (None, sample):
            raise InputError(_NO_OUTLINES)
        outlined = box & objects.segmentation.box
        if outlined != box if wholly else not outlined.size:
            raise InputError(_NO_OUTLINES)
        return objects

    def _objects_at(self, sample: int, points: Sequence[Shape]) -> tuple[Corrected, list[int]]:
        """The objects on screen, and the one at each point. A labelled object there counts before a predicted one."""
        voxels = list(map(Box.of_voxel, points))
        for voxel in voxels:
            self._pin_labelled(sample, voxel)
        labels = []
        for voxel in voxels:
            objects = self._require_objects(sample, voxel, wholly=True)
            labels += self._labels_in(objects, sample, voxel)
        if len(labels) < len(points):
            raise InputError("There is no object here. Click inside an outline.")
        return objects, labels

    def _labels_in(self, objects: Corrected, sample: int, box: Box) -> list[int]:
        own_sample, own_box = _in_objects(objects, sample, box & objects.segmentation.box)
        return [label for label in np.unique(objects.objects.read(own_box, own_sample)).tolist() if label]

    def painted_id(self, sample: int, voxel: Box) -> int:
        return int(self.painting.read(voxel, sample)[0].item()) if (voxel & self._image.box).size else 0

    def _adopt_predicted(self, sample: int, voxel: Box) -> int:
        """Label the predicted object at `voxel`, and return its painted id; or 0 if there is none."""
        objects = self._objects()
        if not (objects and objects.segmentation.sample in (None, sample) and (voxel & objects.segmentation.box).size):
            return 0
        labels = self._labels_in(objects, sample, voxel)
        return self._write_object(objects, labels[0], set()) if labels else 0

    def _pin_labelled(self, sample: int, box: Box, *, only: int = 0) -> None:
        """Pin the objects in `box` that came from a file or an earlier release, so that a gesture acts on them."""
        ids, known = self.painting.read(box, sample)
        for label in np.unique(ids[(ids > 0) & (known < Known.PINNED)]).tolist():
            if only in (0, label):
                self._pin(label, sample, box_around(ids == label, box) or box)

    def _pin(self, label: int, sample: int, near: Box, *, as_label: int = 0) -> list[Box]:
        """Pin all of a painted object, under another id if one is given, and return the boxes that hold it."""
        boxes = self.painting.boxes_of(label, sample, near)
        self._relabel(label, sample, boxes, as_label or label, self._known_for(_enclosing(boxes)))
        return boxes

    def _relabel(self, old: int, sample: int, boxes: Sequence[Box], new: int, known: Known) -> None:
        for box in boxes:
            self._monitor.check()
            self._edit.write(self.painting.read(box, sample)[0] == old, box, sample, new, known)

    def _voxels_of(self, objects: Corrected, label: int) -> _Voxels:
        """If labels that are not pinned cover most of the object, they count instead: the largest is pinned."""
        segmentation = objects.segmentation
        own_sample, around = objects.locate(label)
        sample = own_sample + (segmentation.sample or 0)
        parts, painted, unpinned = [], Counter[int](), Counter[int]()
        tiles = objects.tiles_of(objects.members(label), self.painting.tile)
        for done, (_, tile) in enumerate(tiles):
            self._monitor.progress("Labelling", done, len(tiles))
            mask = objects.owners[objects.fragments.read(tile & around, own_sample)] == label
            box = (tile & around).shift(segmentation.box.start)
            ids, known = self.painting.read(box, sample)
            is_unpinned = mask & (ids > 0) & (known < Known.PINNED)
            mask &= ~is_unpinned
            unpinned.update(_counts(ids[is_unpinned]))
            painted.update(_counts(ids[mask]))
            if tight := box_around(mask, box):
                parts.append((mask[tight.within(box)], tight))
        if unpinned.total() <= painted.total():
            return _Voxels(sample, parts, painted)
        ((labelled, _),) = unpinned.most_common(1)
        boxes = self._pin(labelled, sample, around.shift(segmentation.box.start))
        parts = [(self.painting.read(box, sample)[0] == labelled, box) for box in boxes]
        return _Voxels(sample, parts, Counter([labelled]))

    def _write_object(self, objects: Corrected, label: int, used_ids: set[int], *, absorbs: bool = False) -> int:
        """Label one of `objects`, under a painted id that it holds and that is not used yet, or else a new one.

        With `absorbs`, the other painted objects in it join it whole, also where they lie beyond `objects`.
        """
        voxels = self._voxels_of(objects, label)
        sample, parts, painted, around = voxels.sample, voxels.parts, voxels.painted, voxels.box
        is_all_painted = not painted.pop(0, 0)
        known = self._known_within(objects, around, may_be_cut=is_all_painted)
        old_ids = [old for old, _ in painted.most_common() if old not in used_ids]
        if is_all_painted and len(old_ids) == len(painted) == 1:
            used_ids.add(old_ids[0])
            return old_ids[0]
        new = old_ids[0] if old_ids else self._id_on_next_plane(*parts[0], sample)
        new = new or self._edit.new_id(is_predicted=True)
        used_ids.add(new)
        for old in old_ids[1:] if absorbs else ():
            self._pin(old, sample, around, as_label=new)
        for mask, box in parts:
            self._edit.write(mask, box, sample, new, known)
        return new

    def _write_unless_cut_off(self, objects: Corrected, label: int) -> None:
        with contextlib.suppress(CutOff):
            self._write_object(objects, label, set())

    def _write_background(self, objects: Corrected, label: int) -> None:
        voxels = self._voxels_of(objects, label)
        for old in voxels.painted.keys() - {0}:
            self._relabel(old, voxels.sample, self.painting.boxes_of(old, voxels.sample, voxels.box), 0, Known.PINNED)
        for mask, box in voxels.parts:
            self._edit.write(mask, box, voxels.sample, 0, Known.PINNED)

    def _known_for(self, box: Box) -> Known:
        """How an object that fills `box` is pinned: a single slice of a volume is only a section of one."""
        return Known.SECTION if len(box.shape) == 3 and 1 in box.shape else Known.PINNED

    def _known_within(self, objects: Corrected, around: Box, *, may_be_cut: bool) -> Known:
        """How an object in the box `around` is pinned, given which faces of the segmented box cut it off."""
        region = objects.segmentation.box
        cut = {axis for axis, _ in set(region.inner_faces(self._image.box)) - set(around.inner_faces(region))}
        slice_axes = [axis for axis, length in enumerate(region.shape) if length == 1]
        depth_axes = set(slice_axes or range(objects.ndim - 2))
        # A stored result of a part of the image cannot be widened by moving the view.
        if cut - depth_axes and not (may_be_cut or objects.segmentation.folder):
            raise CutOff
        return Known.SECTION if cut & depth_axes else Known.PINNED

    def _id_on_next_plane(self, mask: np.ndarray, box: Box, sample: int) -> int:
        """The painted object that a section continues, or 0. Under two ids, the step would be learned as a boundary."""
        if len(box.shape) < 3 or box.shape[0] > 1:
            return 0
        around = box.grow((1, *box.shape[1:])) & self._image.box
        ids = self.painting.read(around, sample)[0]
        section = np.zeros(around.shape[1:], bool)
        section[box.within(around)[1:]] = mask[0]
        on_this_plane = ids[box.start[0] - around.start[0]]
        for plane in ids:
            for label, shared in zip(*np.unique(plane[section], return_counts=True), strict=True):
                is_same = 2 * shared > max(section.sum(), np.count_nonzero(plane == label))
                if label and is_same and label not in on_this_plane:
                    return int(label)
        return 0


def _in_objects(objects: Corrected, sample: int, box: Box) -> tuple[int, Box]:
    """A sample and a box of the image, in the voxels of `objects`."""
    segmentation = objects.segmentation
    return sample - (segmentation.sample or 0), box.shift(-a for a in segmentation.box.start)


def _counts(ids: np.ndarray) -> dict[int, int]:
    return dict(np.column_stack(np.unique(ids, return_counts=True)).tolist())


def _enclosing(boxes: Sequence[Box]) -> Box:
    return functools.reduce(operator.or_, boxes)


def _filled_loop(stroke: Stroke, bounds: Box) -> tuple[np.ndarray, Box] | None:
    """What a stroke that ends near its start encloses, its path included: a mask, and its box within `bounds`."""
    path = np.array(stroke.path)
    gap = path[0] - path[-1]
    if np.linalg.norm(gap) > _LOOP_GAP * np.ptp(path, axis=0).max():
        return None
    closing = np.linspace(path[-1], path[0], np.abs(gap).max() + 1).round().astype(int)
    around = box_of_points(path)
    rim, _ = edits.stroke_mask(np.concatenate([path, closing]), (0,) * len(gap), around)
    filled = scipy.ndimage.binary_fill_holes(rim.squeeze()).reshape(rim.shape)
    box = around & bounds
    # Scribbling to and fro also ends near its start.
    return (filled[box.within(around)], box) if box.size and filled.sum() > 2 * rim.sum() else None
