"""Keeping the annotation in step with the corrections, so that the network learns from them and undo takes it back."""

import functools

import numpy as np
import scipy
from pydantic import Field

from affseg.analysis.correcting.corrected import APPROVED, Corrected
from affseg.analysis.correcting.journal import FORMAT_VERSION, Verdict
from affseg.analysis.correcting.patches import TILE, inner_faces
from affseg.annotation.painting import Painting
from affseg.geometry import Box, Shape
from affseg.progress import NO_MONITOR, Monitor
from affseg.store.atomic import write_bytes
from affseg.store.image import standard_index
from affseg.store.records import Record, read_record

_FILE = "taught.json"
_REMEDY = "Restore it from a backup, or delete it: what it has taught then stays as ordinary annotation."
#: The value in the known mask of background that a correction has taught. The brush paints 1.
_TAUGHT_BACKGROUND = 2
#: In pixels, the background that is taught around an object. Without any, objects would be learned to fill the image.
_SURROUNDINGS = 12
#: An object of which the user has painted more than this share is left to their painting.
_MAX_PAINTED = 0.1


class _Lesson(Record):
    """What one object has put into the annotation."""

    #: Its id there; 0 if it is background, or was left out.
    painted_as: int = 0
    #: Changes with the object's voxels and verdict. It is 0 while the annotation may not match.
    checksum: int = 0
    sample: int
    #: In the voxels of the image.
    boxes: tuple[Box, ...]


class _Lessons(Record):
    format_version: int = FORMAT_VERSION
    #: The name of the result that they come from.
    result: str = ""
    by_object: dict[int, _Lesson] = Field(default_factory=dict)


def sync_annotation(painting: Painting, corrected: Corrected, result: str, monitor: Monitor = NO_MONITOR) -> int:
    """Annotate the corrected and confirmed objects of the result of that name, and return how many are annotated.

    Where there is a background, it is marked around them, and deleted objects become part of it. Nothing that the
    user has painted is changed. What an earlier result has taught, and this one knows nothing of, stays as ordinary
    annotation.
    """
    path, wanted = painting.folder / _FILE, _checksums(corrected) if corrected.teaches else {}
    stored = read_record(path, _Lessons, _REMEDY) if path.exists() else _Lessons()
    lessons = {name: lesson for name, lesson in stored.by_object.items() if stored.result == result or name in wanted}
    stale = {name: lesson for name, lesson in lessons.items() if lesson.checksum != wanted.get(name)}
    fresh = {
        name: _lesson(painting, corrected, name, lessons, checksum, monitor)
        for name, checksum in wanted.items()
        if name in stale or name not in lessons
    }
    final = {name: lesson for name, lesson in lessons.items() if name not in stale} | fresh
    if final != stored.by_object:
        doubtful = stale | {name: _doubtful(lesson, stale.get(name)) for name, lesson in fresh.items()}
        # Noted first, so that whatever a crash leaves half painted is found again.
        noted = lessons | {name: lesson.model_copy(update={"checksum": 0}) for name, lesson in doubtful.items()}
        write_bytes(path, _Lessons(result=result, by_object=noted).model_dump_json().encode())
        _repaint(painting, corrected, final, noted, list(doubtful.values()), monitor)
        write_bytes(path, _Lessons(result=result, by_object=final).model_dump_json().encode())
    return sum(lesson.painted_as > 0 for lesson in final.values())


def _checksums(corrected: Corrected) -> dict[int, int]:
    """For each object that has something to teach, a number that is negative if it is deleted."""
    sums = np.bincount(
        corrected.owners, corrected.fragment_sizes * (np.arange(len(corrected.owners)) % 65521 + 1), corrected.unused_id
    )
    deleted = [] if corrected.segmentation.settings.data.objects_fill else corrected.with_verdict(Verdict.DELETED)
    signs = dict.fromkeys(corrected.with_verdict(*APPROVED), 1) | dict.fromkeys(deleted, -1)
    return {name: sign * int(sums[name]) for name, sign in signs.items() if sums[name]}


def _lesson(
    painting: Painting, corrected: Corrected, name: int, lessons: dict[int, _Lesson], checksum: int, monitor: Monitor
) -> _Lesson:
    (sample, around), members, region = corrected.locate(name), corrected.members(name), corrected.segmentation.box
    boxes = [(tile & around).shift(region.start) for _, tile in corrected.tiles_of(members, TILE[len(around.shape)])]
    lesson = _Lesson(checksum=checksum, sample=sample, boxes=tuple(boxes))
    # Where only a part of the image was segmented, its edge would be learned as the object's.
    is_cut_off = set(inner_faces(region, painting.pair.raw.box)) - set(inner_faces(around, corrected.box))
    if checksum < 0 or is_cut_off:
        return lesson
    ours, painted = [0, *(other.painted_as for other in lessons.values())], 0
    for box in boxes:
        monitor.check()
        if (is_painted := ~np.isin(painting.pair.labels.read(box, sample), ours)).any():
            painted += int(np.count_nonzero(corrected.owners[_fragments(corrected, box, sample)[is_painted]] == name))
    if painted > _MAX_PAINTED * corrected.fragment_sizes[members].sum():
        return lesson
    before = lessons[name].painted_as if name in lessons else 0
    reached = tuple(box.grow(_reach(corrected)) & region for box in boxes)
    return lesson.model_copy(update={"painted_as": before or painting.reserve_ids(1)[0], "boxes": reached})


def _reach(corrected: Corrected) -> Shape:
    """How far from an object its background is taught, along each axis."""
    pixels = 0 if corrected.segmentation.settings.data.objects_fill else _SURROUNDINGS
    return (0, pixels, pixels)[-len(corrected.box.shape) :]


def _doubtful(fresh: _Lesson, stale: _Lesson | None) -> _Lesson:
    """A lesson that covers all that either may have painted."""
    if stale is None:
        return fresh
    boxes = tuple(dict.fromkeys(fresh.boxes + stale.boxes))
    return fresh.model_copy(update={"boxes": boxes, "painted_as": fresh.painted_as or stale.painted_as})


def _repaint(
    painting: Painting,
    corrected: Corrected,
    final: dict[int, _Lesson],
    noted: dict[int, _Lesson],
    changed: list[_Lesson],
    monitor: Monitor,
) -> None:
    """Wherever a lesson has `changed`, wipe the ids of the `noted` lessons and paint the `final` ones."""
    ids, known = np.zeros(corrected.unused_id, np.uint32), np.zeros(corrected.unused_id, np.uint8)
    for name, lesson in final.items():
        ids[name], known[name] = lesson.painted_as, _TAUGHT_BACKGROUND * (lesson.checksum < 0)
    ours = [0, *(lesson.painted_as for lesson in noted.values())]
    boxes = {(lesson.sample, box & corrected.segmentation.box) for lesson in changed for box in lesson.boxes}
    places = [(sample, part) for sample, box in sorted(boxes) if box.size for part in box.split(TILE[len(box.shape)])]
    for done, (sample, box) in enumerate(places):
        monitor.progress("Teaching", done, len(places))
        around, index = (
            box.grow(_reach(corrected)) & corrected.segmentation.box,
            standard_index(painting.pair.raw, box, sample),
        )
        owners, inner = corrected.owners[_fragments(corrected, around, sample)], box.within(around)
        is_near = scipy.ndimage.maximum_filter(ids[owners] > 0, [2 * pixels + 1 for pixels in _reach(corrected)])
        background = np.where(is_near & (owners == 0), _TAUGHT_BACKGROUND, known[owners])
        painting.ids.rewrite(index, functools.partial(_replaced, ours, ids[owners[inner]]))
        painting.known.rewrite(index, functools.partial(_replaced, [0, _TAUGHT_BACKGROUND], background[inner]))
        painting.flush()


def _replaced(replaceable: list[int], new: np.ndarray, old: np.ndarray) -> np.ndarray:
    return np.where(np.isin(old, replaceable), new, old)


def _fragments(corrected: Corrected, box: Box, sample: int) -> np.ndarray:
    """In a box of the image."""
    return corrected.fragments.read(box.shift(-a for a in corrected.segmentation.box.start), sample)
