"""Syncing corrections into the painted annotation, so that the network learns from them and undo takes that back."""

import numpy as np
import scipy
from pydantic import Field

from affseg.analysis.correcting.corrected import APPROVED, Corrected
from affseg.analysis.correcting.journal import FORMAT_VERSION, Verdict
from affseg.analysis.correcting.patches import TILE
from affseg.annotation.painting import Painting
from affseg.geometry import Box, Shape, with_z
from affseg.progress import NO_MONITOR, Monitor
from affseg.store.atomic import write_bytes
from affseg.store.image import standard_index
from affseg.store.records import Record, read_record

_FILE = "taught.json"
_REMEDY = "Restore it from a backup, or delete it: what it has taught then stays as ordinary annotation."
#: The value in the known mask of background that comes from a correction. The brush paints 1.
_SYNCED_BACKGROUND = 2
#: In pixels, the background that is annotated around an object. Without it, objects would be learned to fill the image.
_BACKGROUND_MARGIN = 12
#: An object of which the user has painted more than this share is left to their painting.
_MAX_PAINTED_SHARE = 0.1


class _SyncedObject(Record):
    """What one corrected object has written into the annotation."""

    #: Its id in the annotation; 0 if it is background, or was left out.
    painted_as: int = 0
    #: Changes with the object's voxels and verdict. It is 0 while the annotation may not match.
    checksum: int = 0
    sample: int
    #: In the voxels of the image.
    boxes: tuple[Box, ...]


class _SyncLog(Record):
    format_version: int = FORMAT_VERSION
    #: The name of the result that the objects come from.
    result: str = ""
    by_object: dict[int, _SyncedObject] = Field(default_factory=dict)


def sync_annotation(painting: Painting, corrected: Corrected, result: str, monitor: Monitor = NO_MONITOR) -> int:
    """Annotate the corrected and confirmed objects of the named `result`, and return how many are annotated.

    Where there is a background, it is marked around them, and deleted objects become part of it. Nothing that the
    user has painted is changed. Objects synced from an earlier result, and not transferred, stay as annotation.
    """
    path = painting.folder / _FILE
    stored = read_record(path, _SyncLog, _REMEDY) if path.exists() else _SyncLog()
    wanted = _checksums(corrected) if corrected.teaches else {}
    entries = {label: entry for label, entry in stored.by_object.items() if stored.result == result or label in wanted}
    stale = {label: entry for label, entry in entries.items() if entry.checksum != wanted.get(label)}
    fresh = {
        label: _plan_object(painting, corrected, label, entries, checksum, monitor)
        for label, checksum in wanted.items()
        if label in stale or label not in entries
    }
    final = {label: entry for label, entry in entries.items() if label not in stale} | fresh
    if final != stored.by_object:
        dirty = stale | {label: _covering(entry, stale.get(label)) for label, entry in fresh.items()}
        # Logged first, so that whatever a crash leaves half painted is found again.
        pending = entries | {label: entry.model_copy(update={"checksum": 0}) for label, entry in dirty.items()}
        write_bytes(path, _SyncLog(result=result, by_object=pending).model_dump_json().encode())
        _repaint(painting, corrected, final, pending, list(dirty.values()), monitor)
        write_bytes(path, _SyncLog(result=result, by_object=final).model_dump_json().encode())
    return sum(entry.painted_as > 0 for entry in final.values())


def _checksums(corrected: Corrected) -> dict[int, int]:
    """A checksum of the voxels of each object that belongs in the annotation; negative if it is deleted."""
    weights = np.arange(len(corrected.owners)) % 65521 + 1
    sums = np.bincount(corrected.owners, corrected.fragment_sizes * weights, corrected.unused_id)
    deleted = [] if corrected.objects_fill else corrected.with_verdict(Verdict.DELETED)
    signs = dict.fromkeys(corrected.with_verdict(*APPROVED), 1) | dict.fromkeys(deleted, -1)
    return {label: sign * int(sums[label]) for label, sign in signs.items() if sums[label]}


def _plan_object(
    painting: Painting,
    corrected: Corrected,
    label: int,
    entries: dict[int, _SyncedObject],
    checksum: int,
    monitor: Monitor,
) -> _SyncedObject:
    sample, around = corrected.locate(label)
    members = corrected.members(label)
    region = corrected.segmentation.box
    boxes = [(tile & around).shift(region.start) for _, tile in corrected.tiles_of(members, TILE[corrected.ndim])]
    entry = _SyncedObject(checksum=checksum, sample=sample, boxes=tuple(boxes))
    # Where only a part of the image was segmented, its edge would be learned as the object's.
    is_cut_off = set(region.inner_faces(painting.pair.raw.box)) - set(around.inner_faces(corrected.box))
    if checksum < 0 or is_cut_off:
        return entry
    synced_ids = [0, *(other.painted_as for other in entries.values())]
    painted = 0
    for box in boxes:
        monitor.check()
        if (is_painted := ~np.isin(painting.pair.labels.read(box, sample), synced_ids)).any():
            painted += int((corrected.owners[_read_fragments(corrected, box, sample)[is_painted]] == label).sum())
    if painted > _MAX_PAINTED_SHARE * corrected.fragment_sizes[members].sum():
        return entry
    before = entries[label].painted_as if label in entries else 0
    reached = tuple(box.grow(_reach(corrected)) & region for box in boxes)
    return entry.model_copy(update={"painted_as": before or painting.reserve_ids(1)[0], "boxes": reached})


def _reach(corrected: Corrected) -> Shape:
    """How far around an object the background is annotated, in voxels along each axis."""
    pixels = 0 if corrected.objects_fill else _BACKGROUND_MARGIN
    return with_z((pixels, pixels), corrected.ndim, z=0)


def _covering(fresh: _SyncedObject, stale: _SyncedObject | None) -> _SyncedObject:
    """An entry that covers all that either may have painted."""
    if stale is None:
        return fresh
    boxes = tuple(dict.fromkeys(fresh.boxes + stale.boxes))
    return fresh.model_copy(update={"boxes": boxes, "painted_as": fresh.painted_as or stale.painted_as})


def _repaint(
    painting: Painting,
    corrected: Corrected,
    final: dict[int, _SyncedObject],
    pending: dict[int, _SyncedObject],
    changed: list[_SyncedObject],
    monitor: Monitor,
) -> None:
    """Wherever an entry has `changed`, wipe the ids of the `pending` entries and paint the `final` ones."""
    ids, known = np.zeros(corrected.unused_id, np.uint32), np.zeros(corrected.unused_id, np.uint8)
    for label, entry in final.items():
        ids[label] = entry.painted_as
        known[label] = _SYNCED_BACKGROUND if entry.checksum < 0 else 0
    synced_ids = [0, *(entry.painted_as for entry in pending.values())]
    boxes = {(entry.sample, box & corrected.segmentation.box) for entry in changed for box in entry.boxes}
    places = [(sample, part) for sample, box in sorted(boxes) if box.size for part in box.split(TILE[len(box.shape)])]
    for done, (sample, box) in enumerate(places):
        monitor.progress("Teaching", done, len(places))
        around = box.grow(_reach(corrected)) & corrected.segmentation.box
        owners = corrected.owners[_read_fragments(corrected, around, sample)]
        is_near = scipy.ndimage.maximum_filter(ids[owners] > 0, [2 * pixels + 1 for pixels in _reach(corrected)])
        background = np.where(is_near & (owners == 0), _SYNCED_BACKGROUND, known[owners])
        index, inner = standard_index(painting.pair.raw, box, sample), box.within(around)
        painting.ids.replace(index, synced_ids, ids[owners[inner]])
        painting.known.replace(index, [0, _SYNCED_BACKGROUND], background[inner])
        painting.flush()


def _read_fragments(corrected: Corrected, box: Box, sample: int) -> np.ndarray:
    """The fragments in a `box` that is in the voxels of the image."""
    return corrected.fragments.read(box.shift(-a for a in corrected.segmentation.box.start), sample)
