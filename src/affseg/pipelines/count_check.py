"""A check of the count: planning its boxes, segmenting one, storing it, and its words in a report.

Only the functions that are given a model load torch.
"""

import datetime
import itertools
from collections.abc import Collection, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt

from affseg.analysis.count_check.boxes import box_shape, random_boxes, typical_extent
from affseg.analysis.count_check.estimate import CONFIDENCE, CountEstimate, estimate_count
from affseg.analysis.count_check.tally import Tally
from affseg.analysis.report.contents import CheckedCount
from affseg.errors import InputError, explain
from affseg.geometry import Box, Shape
from affseg.inference.predictor import LoadedModel, Predictor
from affseg.inference.result import Segmentation
from affseg.inference.view import segment_box
from affseg.network.outputs import WATERSHED_INPUTS
from affseg.ops.codes import HIDDEN, UNPAINTED
from affseg.pipelines.pictures import ProjectPicture
from affseg.progress import Monitor
from affseg.store.atomic import write_bytes
from affseg.store.image import Image
from affseg.store.keys import key_of
from affseg.store.project import Project, Role
from affseg.store.records import Record, read_record
from affseg.text import counted

_FILE = "count-check.json"
_MAX_BOXES = 100
#: Of a longer list, only so many random pictures are opened.
_MAX_PICTURES = 100
#: By the number of axes: the windows in which the density of objects is measured, and their sides in diameters.
_WINDOWS, _WINDOW_SIDE = {2: 4, 3: 3}, {2: 12, 3: 4}
#: In pixels, for a model that does not know the size of its objects.
_DIAMETER = 32
#: In diameters: the margins around a box that are tried, until no object of the box is cut off.
_MARGINS = (1.5, 3, 6)
_MAX_VOXELS = 2**23


class Place(Record):
    """A box of a sample. `picture` is an index into the project's list, as it was when the check began."""

    picture: NonNegativeInt
    sample: NonNegativeInt
    start: Shape
    stop: Shape

    @property
    def box(self) -> Box:
        return Box(self.start, self.stop)


class CountCheck(Record):
    format_version: int = 1
    #: The `identity` of the model, which covers its watershed settings.
    model: str
    #: The `key_of_pictures` that the places were drawn from.
    pictures: str
    date: datetime.date
    #: The shape of a typical object, in voxels.
    extent: tuple[Annotated[int, Field(gt=0)], ...]
    #: In the order in which they are to be checked.
    places: tuple[Place, ...]
    #: Of the first places.
    tallies: tuple[Tally, ...] = ()

    @property
    def next_place(self) -> Place | None:
        return next(iter(self.places[len(self.tallies) :]), None)

    @property
    def estimate(self) -> CountEstimate:
        return estimate_count(self.tallies)

    def with_tallies(self, tallies: Sequence[Tally]) -> "CountCheck":
        return self.model_copy(update={"tallies": tuple(tallies)})

    def describe(self, *, is_stale: bool) -> str:
        statement = self.estimate.describe()
        return f"Out of date, since the model or its watershed has changed. {statement}" if is_stale else statement

    def describe_method(self) -> str:
        samples = {(place.picture, place.sample) for place in self.places[: len(self.tallies)]}
        return (
            f"Checked on {self.date} by correcting {self.estimate.describe_basis()}, drawn at random from places that "
            f"the model had not learned from, in {counted(len(samples), 'picture')}. The range is a {CONFIDENCE:.0%} "
            "confidence interval for the total of the project's pictures, before corrections and filters. "
            "A single picture, or one of another kind, may be further off."
        )


def key_of_pictures(pictures: Sequence[ProjectPicture]) -> str:
    return key_of([(picture.source.path or picture.name, picture.source.channels) for picture in pictures])


def read_check(project: Project) -> CountCheck | None:
    path = project.review / _FILE
    return read_record(path, CountCheck, "Check the count again.") if path.exists() else None


def write_check(project: Project, check: CountCheck) -> None:
    write_bytes(project.review / _FILE, check.model_dump_json().encode())


def plan_places(
    model: LoadedModel,
    image: Image,
    pictures: dict[int, ProjectPicture],
    rng: np.random.Generator,
    monitor: Monitor,
    *,
    has_learned: bool,
) -> tuple[Shape, tuple[Place, ...]]:
    """The shape of a typical object in `image`, and random places in those of the `pictures` that are like it.

    If the model `has_learned` from labels, or was chosen by them, no place has any in it or near it.
    """
    extent, shape = _measure_objects(model, image, rng, monitor)
    sizes = _sizes_of_like(image, pictures, rng, monitor)
    numbers = list(sizes)
    drawn = (
        Place(picture=numbers[index], sample=sample, start=box.start, stop=box.stop)
        for index, sample, box in random_boxes(list(sizes.values()), shape, rng)
    )

    def is_fresh(place: Place) -> bool:
        monitor.check()
        picture = pictures[place.picture]
        if not (has_learned and picture.pair) or picture.role is Role.SEGMENT:
            return True
        codes = picture.pair.read_codes(place.box.grow([length // 2 for length in extent]), place.sample)
        return bool(np.isin(codes, (UNPAINTED, HIDDEN)).all())

    places = tuple(itertools.islice(filter(is_fresh, drawn), _MAX_BOXES))
    if not places:
        raise InputError("The network has learned from labels all over your pictures. Open one more, to check on that.")
    return extent, places


def segment_place(model: LoadedModel, image: Image, place: Place, extent: Shape, monitor: Monitor) -> Segmentation:
    """Segment a box with enough around it to hold the whole of its objects, as far as memory allows."""
    if len(place.start) != len(image.shape) or place.box & image.box != place.box or place.sample >= image.samples:
        raise InputError(f"{image.name} had another shape when this check began. Put its axes back.")
    predictor = model.get_predictor(image, monitor)
    regions = [place.box.grow(np.ceil(np.multiply(extent, m)).astype(int).tolist()) & image.box for m in _MARGINS]
    for region in [regions[0], *(region for region in regions[1:] if region.size <= _MAX_VOXELS)]:
        monitor.check()
        segmentation = segment_box(predictor, region, place.sample, WATERSHED_INPUTS)
        labels = segmentation.objects.read()
        faces = [np.take(labels, index, axis) for axis, index in region.inner_faces(image.box)]
        inside = np.unique(labels[place.box.within(region)])
        if not any(np.isin(face, inside[inside > 0]).any() for face in faces):
            break
    return segmentation


def checked_count(project: Project, identities: Collection[str]) -> CheckedCount | None:
    """What a report says of the project's check, if it has one. `identities` are those of the model reported on."""
    try:
        check = read_check(project)
    except InputError as error:
        return CheckedCount("The check cannot be read.", str(error), applies=False)
    if not (check and check.tallies):
        return None
    applies = check.model in identities
    return CheckedCount(check.describe(is_stale=not applies), check.describe_method(), applies)


def _measure_objects(
    model: LoadedModel, image: Image, rng: np.random.Generator, monitor: Monitor
) -> tuple[Shape, Shape]:
    """The shape of a typical object, and of a box with a handful of them, from a few random windows."""
    info = model.own_model.info if model.own_model else None
    diameter = (info and (info.image_diameter or info.diameter)) or _DIAMETER
    ndim = len(image.shape)
    guess = np.ceil(diameter * image.voxel_size[-1] / np.array(image.voxel_size)).astype(int)
    largest = (48, 256, 256) if ndim == 3 else (1024, 1024)
    window = tuple(np.minimum(_WINDOW_SIDE[ndim] * guess, largest).tolist())
    predictor = model.get_predictor(image, monitor)
    drawn = itertools.islice(random_boxes([(image.samples, image.shape)], window, rng), _WINDOWS[ndim])
    windows = [_objects_in(predictor, box, sample, monitor) for _, sample, box in drawn]
    extent = typical_extent(windows) or tuple(guess.tolist())
    return extent, box_shape(windows, extent, image.shape)


def _objects_in(predictor: Predictor, box: Box, sample: int, monitor: Monitor) -> np.ndarray:
    monitor.check()
    return segment_box(predictor, box, sample, WATERSHED_INPUTS).objects.read()


def _sizes_of_like(
    image: Image, pictures: dict[int, ProjectPicture], rng: np.random.Generator, monitor: Monitor
) -> dict[int, tuple[int, Shape]]:
    """The samples and the shape of each picture that has the axes and channels of `image`."""
    sizes, left_out = {}, []
    for number in rng.permutation(list(pictures)).tolist():
        monitor.check()
        try:
            other = pictures[number].open()
        except (InputError, OSError) as error:
            left_out.append(explain(error))
            continue
        if (len(other.shape), other.channels) == (len(image.shape), image.channels):
            sizes[number] = other.samples, other.shape
        else:
            left_out.append(f"{pictures[number].name} has other axes or channels.")
        if len(sizes) == _MAX_PICTURES:
            break
    if left_out:
        monitor.notice(f"The check leaves out {counted(len(left_out), 'picture')}. {left_out[0]}")
    return sizes
