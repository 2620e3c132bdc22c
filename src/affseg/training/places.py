"""Choosing the labelled places that snapshots show: the same few through all of training, and those of highest loss."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from scipy import ndimage

from affseg.annotation.survey import SPOT, BlockKey, Survey
from affseg.errors import InputError
from affseg.geometry import Box, Frame, Shape, with_z
from affseg.inference.own_model import NetworkPredictor
from affseg.network.devices import CPU
from affseg.network.model import Model
from affseg.network.outputs import BOUNDARY_HEAD
from affseg.ops.dots import inside
from affseg.progress import Monitor
from affseg.settings.choices import apply
from affseg.settings.schema import Settings
from affseg.store.snapshots import Place, PlaceKind, Snapshot, list_snapshots, read_contents
from affseg.training.dot_training_set import DotTrainingSet
from affseg.training.sampler import Sampler
from affseg.training.snapshot import LabelledImage, snapshot_of_place, target_reach
from affseg.training.training_set import TrainingSet

#: The places of each kind that are followed, by the network's axes. A 3D network reads far more than it predicts.
_FOLLOWED: dict[int, dict[PlaceKind, int]] = {2: {"learned": 2, "held back": 2}, 3: {"learned": 1, "held back": 1}}
_DRAWS = 12
#: Of more labels than this many voxels, a fixed random part is searched for high losses.
_MAX_SEARCHED = 2**24
#: In diameters of an object: the sigma by which the loss is summed, and the least distance between two peaks.
_LOSS_SIGMA, _PEAK_DISTANCE = 0.25, 1.0


def place_shape(settings: Settings, diameter: float, ndim: int) -> Shape:
    """The shape of a place in an image of `ndim` axes: a few objects of `diameter` pixels across."""
    if settings.ndim == 3:
        return (4, *(int(np.clip(4 * diameter, 64, 160)),) * 2)
    return with_z((int(np.clip(4 * diameter, 96, 192)),) * 2, ndim, 1)


def nearest_labels(sampler: Sampler, shape: Shape, near: BlockKey | None) -> BlockKey:
    """A box around the labelled spot closest to `near`, or to the middle of the first labelled picture."""
    rows = sampler.spots.rows
    number, sample, box = near or (rows[0, 0], rows[0, 1], sampler.cache.pairs[rows[0, 0]].region)
    same_picture = rows[(rows[:, :2] == (number, sample)).all(1)]
    rows = same_picture if len(same_picture) else rows
    return _around_spot(sampler, rows[np.argmin(np.abs(rows[:, 2:] - box.centre).sum(1))].tolist(), shape)


class FollowedPlaces:
    """The places that every snapshot of a training shows. One is replaced only when its labels or their role go."""

    def __init__(self, training_set: TrainingSet, folder: Path) -> None:
        """The places of the last snapshot in `folder` are kept, so that a resumed training goes on with them."""
        self._training_set = training_set
        self._places: dict[Place, LabelledImage] = {}
        self._earlier: Sequence[Place] = ()
        with contextlib.suppress(InputError, IndexError):
            self._earlier = read_contents(list_snapshots(folder)[-1]).places

    def snapshots(self, model: Model, view: BlockKey | None) -> list[tuple[Snapshot, Frame]]:
        """A snapshot of each place, with its frame. The labels nearest to any `view` are followed from now on."""
        data, images = self._training_set, self._images()
        for place in self._earlier:
            if (number := place.find([image.pair.raw for image in images])) is not None:
                self._places[place] = images[number]
        self._earlier = ()
        current = {image.pair: image for image in images}
        kept = {place: current[image.pair] for place, image in self._places.items() if image.pair in current}
        self._places = {place: image for place, image in kept.items() if self._is_still_valid(place, image)}

        shape = place_shape(model.settings, data.facts.diameter, len(data.facts.shape))
        if view:
            self._places = {place: image for place, image in self._places.items() if place.kind != "view"}
            self._add("view", nearest_labels(data.sampler, shape, view), images)
        counts = _FOLLOWED[model.settings.ndim]
        self._fill("learned", self._learned(shape), counts["learned"], images)
        self._fill("held back", self._held_back(shape, images), counts["held back"], images)
        in_order = sorted(self._places.items(), key=lambda item: get_args(PlaceKind).index(item[0].kind))
        return [
            (
                snapshot_of_place(model, image, place, self._hidden(place, image)),
                image.pair.raw.frame.starting_at(place.box.start),
            )
            for place, image in in_order
        ]

    def _images(self) -> list[LabelledImage]:
        """The training images, and then the validation images that are scored on."""
        data, classes = self._training_set, self._training_set.classes
        raws = dict(zip(data.cache.pairs, data.cache.raws, strict=True))
        raws |= {piece.pair: piece.raw for piece in data.validator.pieces}
        sparse = any(pair.sparse for pair in data.cache.pairs)
        if not classes:
            return [LabelledImage(pair, raw, sparse) for pair, raw in raws.items()]
        names = classes.labels.names
        return [LabelledImage(pair, raw, sparse, classes.labels.marks_on(pair), names) for pair, raw in raws.items()]

    def _hidden(self, place: Place, image: LabelledImage) -> list[Box]:
        """The held-back cells that training cannot see around a place that it learns from."""
        data = self._training_set
        if place.kind == "held back":
            return []
        return [
            box for n, sample, box in data.held_boxes if (data.cache.pairs[n], sample) == (image.pair, place.sample)
        ]

    def _is_still_valid(self, place: Place, image: LabelledImage) -> bool:
        data = self._training_set
        if place.kind == "held back":
            pieces = (
                piece for piece in data.validator.pieces if (piece.pair, piece.sample) == (image.pair, place.sample)
            )
            return any((piece.truth[(piece.box & place.box).within(piece.box)] > 0).any() for piece in pieces)
        if image.pair not in data.cache.pairs:
            return False
        return bool(data.cache.read(data.cache.pairs.index(image.pair), place.sample, place.box)[1].max() >= 0)

    def _fill(self, kind: PlaceKind, keys: Iterator[BlockKey], count: int, images: Sequence[LabelledImage]) -> None:
        """Add places until there are `count` of this kind, leaving out those that show much of another."""
        while len(same := [item for item in self._places.items() if item[0].kind == kind]) < count:
            if (key := next(keys, None)) is None:
                return
            number, sample, box = key
            beside = [place for place, image in same if (image.pair, place.sample) == (images[number].pair, sample)]
            if all(4 * (place.box & box).size <= box.size for place in beside):
                self._add(kind, key, images)

    def _add(self, kind: PlaceKind, key: BlockKey, images: Sequence[LabelledImage]) -> None:
        number, sample, box = key
        self._places[Place.of(kind, number, images[number].pair.raw, sample, box)] = images[number]

    def _learned(self, shape: Shape) -> Iterator[BlockKey]:
        """Boxes where patches are drawn, those with the most labels first."""
        sampler, rng = self._training_set.sampler, np.random.default_rng(0)

        def labelled(key: BlockKey) -> int:
            codes = sampler.cache.read(*key)[1]
            return int(np.count_nonzero(codes >= 0) + np.count_nonzero(codes > 0))

        keys = [_around_spot(sampler, sampler.spots.draw(rng), shape) for _ in range(_DRAWS)]
        yield from sorted(keys, key=labelled, reverse=True)

    def _held_back(self, shape: Shape, images: Sequence[LabelledImage]) -> Iterator[BlockKey]:
        """Boxes around objects that are scored on, which hold no label that is learned from."""
        data, rng = self._training_set, np.random.default_rng(0)
        pairs = [image.pair for image in images]
        pieces = sorted(data.validator.pieces, key=lambda piece: -len(np.unique(piece.truth)))
        for piece in (pieces * _DRAWS)[:_DRAWS]:
            voxel = np.unravel_index(rng.choice(np.flatnonzero(piece.truth > 0)), piece.truth.shape)
            box = Box.around(np.add(voxel, piece.box.start), shape).moved_into(piece.scored) & piece.scored
            yield pairs.index(piece.pair), piece.sample, box


class DotPlaces:
    """The places among dots that every snapshot shows, one of each kind. One is replaced only when its dots go."""

    def __init__(self, dots: DotTrainingSet) -> None:
        self._dots = dots
        self._places: dict[PlaceKind, BlockKey] = {}

    def snapshots(self, model: Model, view: BlockKey | None) -> list[tuple[Snapshot, Frame]]:
        """A snapshot of each place, with its frame. The dots nearest to any `view` are followed from now on."""
        dots = self._dots
        if not (dots.is_active and model.info.can_count):
            return []
        shape = place_shape(model.settings, dots.survey.diameters[-1], len(dots.survey.diameters))
        if view:
            self._places["view"] = nearest_labels(dots.sampler, shape, view)
        self._follow("learned", dots.dot_rows(held=False), shape)
        self._follow("held back", dots.dot_rows(held=True), shape)
        return [self._snapshot(model, kind) for kind in get_args(PlaceKind) if kind in self._places]

    def _follow(self, kind: PlaceKind, rows: np.ndarray, shape: Shape) -> None:
        """Keep the place of this kind while it has one of the dots `rows`, and else take that with the most."""

        def dots_in(key: BlockKey) -> int:
            return int(np.sum((rows[:, :2] == key[:2]).all(1) & inside(rows[:, 2:], key[2])))

        if kind in self._places and not dots_in(self._places[kind]):
            del self._places[kind]
        if kind not in self._places and len(rows):
            drawn = np.random.default_rng(0).choice(rows, _DRAWS).tolist()
            self._places[kind] = max((self._around(kind, row, shape) for row in drawn), key=dots_in)

    def _around(self, kind: PlaceKind, row: Sequence[int], shape: Shape) -> BlockKey:
        """A box around a dot. That of a held-back dot keeps to its cell, so that it shows none that is learned."""
        number, sample, *voxel = row
        bounds = self._dots.survey.pairs[number].raw.box
        if kind == "held back":
            held = (box for *picture, box in self._dots.held_boxes if picture == [number, sample])
            bounds &= next(box for box in held if box.contains(voxel))
        return number, sample, Box.around(voxel, shape).moved_into(bounds) & bounds

    def _snapshot(self, model: Model, kind: PlaceKind) -> tuple[Snapshot, Frame]:
        dots, (number, sample, box) = self._dots, self._places[kind]
        pair = dots.survey.pairs[number]
        image = LabelledImage(pair.objects, dots.sampler.cache.raws[number], sparse=True, dots=pair)
        held = [cell for *picture, cell in dots.held_boxes if picture == [number, sample]]
        place = Place.of(kind, number, pair.raw, sample, box)
        snapshot = snapshot_of_place(model, image, place, () if kind == "held back" else held)
        return snapshot, pair.raw.frame.starting_at(box.start)


@dataclass(frozen=True)
class LossPeak:
    """A voxel of an image, given by its number, around which prediction and labels disagree."""

    image: int
    sample: int
    voxel: Shape
    #: The mean loss per voxel, under a Gaussian of about an object's size.
    loss: float


def find_loss_peaks(
    model: Model, images: Sequence[LabelledImage], survey: Survey, count: int, monitor: Monitor
) -> tuple[list[LossPeak], float]:
    """The `count` highest peaks of the loss of affinities and foreground, and the share of the labels searched."""
    size = np.array(survey.facts().object_size)
    if len(size) > model.settings.ndim:
        size[0] = 0
    distance = np.ceil(_PEAK_DISTANCE * size).astype(int)
    boxes = list(_labelled_boxes(survey, by_plane=model.settings.ndim == 2))
    boxes = [boxes[n] for n in np.random.default_rng(0).permutation(len(boxes))]
    voxels = np.cumsum([box.size for _, _, box in boxes])
    boxes = boxes[: int(np.searchsorted(voxels, _MAX_SEARCHED)) + 1]
    peaks = []
    for done, (number, sample, box) in enumerate(boxes):
        monitor.progress("Searching the labels", done, len(boxes))
        margin = with_z(np.ceil(size[-2:] / 2).astype(int).tolist(), len(size), 0)
        wider = box.grow(margin) & images[number].pair.raw.box
        loss = _loss_map(model, images[number], sample, wider, monitor)
        smooth = ndimage.gaussian_filter(loss, _LOSS_SIGMA * size, mode="constant", truncate=2.5)[box.within(wider)]
        for _ in range(count):
            voxel = np.unravel_index(smooth.argmax(), smooth.shape)
            if smooth[voxel] <= 0:
                break
            peaks.append(LossPeak(number, sample, tuple(np.add(voxel, box.start).tolist()), float(smooth[voxel])))
            smooth[(Box.of_voxel(voxel).grow(distance.tolist()) & Box.of_shape(smooth.shape)).slices] = 0
    return _highest_apart(peaks, distance, count), float(voxels[len(boxes) - 1] / voxels[-1])


def _around_spot(sampler: Sampler, spot: Sequence[int], shape: Shape) -> BlockKey:
    number, sample, *corner = spot
    whole = sampler.cache.pairs[number].raw.box
    centre = np.add(corner, with_z((SPOT // 2, SPOT // 2), len(corner), 0))
    return number, sample, Box.around(centre, shape).moved_into(whole) & whole


def _labelled_boxes(survey: Survey, *, by_plane: bool) -> Iterator[BlockKey]:
    """The bounding box of the labels in each block, or `by_plane` in each of its planes."""
    for (number, sample, _), block in sorted(survey.blocks.items(), key=lambda item: item[0]):
        spots = block.spots
        extent = with_z((SPOT, SPOT), spots.shape[1], 1)
        groups = [spots[spots[:, 0] == z] for z in np.unique(spots[:, 0])] if by_plane and len(extent) == 3 else [spots]
        for group in groups:
            box = Box(tuple(group.min(0).tolist()), tuple((group.max(0) + extent).tolist()))
            yield number, sample, box & survey.pairs[number].raw.box


def _loss_map(model: Model, image: LabelledImage, sample: int, box: Box, monitor: Monitor) -> np.ndarray:
    """Each voxel's weighted cross-entropy, (*box.shape), as the mean over the affinities and the foreground."""
    settings = apply(model.settings, {"targets.descriptor_weight": 0})
    prediction = NetworkPredictor(model, image.raw, monitor.quiet()).predict(box, sample)
    wider = box.grow(target_reach(settings, len(box.shape)))
    targets = image.targets(image.pair.read_codes(wider, sample), settings, CPU)
    truth, weights = (
        tensors.heads[BOUNDARY_HEAD][0].reshape(-1, *wider.shape)[:, *box.within(wider)]
        for tensors in (targets.values, targets.weights)
    )
    # The floor keeps a few voxels of which the network is certain from outweighing a whole object.
    chance = (1 - (torch.from_numpy(prediction.values) - truth).abs()).clamp_(min=math.exp(-5))
    return -(chance.log_() * weights).mean(0).numpy() * prediction.valid


def _highest_apart(peaks: Sequence[LossPeak], distance: np.ndarray, count: int) -> list[LossPeak]:
    """Non-maximum suppression, since a peak near the face of a block is also found from the next."""
    kept: list[LossPeak] = []
    for peak in sorted(peaks, key=lambda peak: -peak.loss):
        beside = (other for other in kept if (other.image, other.sample) == (peak.image, peak.sample))
        if all((np.abs(np.subtract(peak.voxel, other.voxel)) > distance).any() for other in beside):
            kept.append(peak)
        if len(kept) == count:
            break
    return kept
