"""Validation: scoring a model on labels that it has not learned from, and tuning the watershed on them."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from bioimage_cpp.segmentation import label

from affseg.annotation.pair import Pair
from affseg.annotation.survey import BlockKey, Survey
from affseg.geometry import Box, Shape, with_z
from affseg.inference.normalise import Contrasts, NormalisedImage
from affseg.inference.own_model import NetworkPredictor
from affseg.inference.predictor import Prediction
from affseg.inference.segment import fragments_of, graph_of, lift_to_3d, object_lut, settings_for_box
from affseg.network.devices import memory_format, to_device
from affseg.network.model import Model
from affseg.ops.certainty import shifted_certainty
from affseg.ops.codes import HIDDEN, UNFINISHED, UNPAINTED
from affseg.ops.fragments import FragmentGraph
from affseg.ops.metrics import Overlaps, Scores, score
from affseg.progress import Monitor
from affseg.settings.choices import Choices, apply, value_of
from affseg.settings.defaults import DataFacts, default_min_size, default_threshold
from affseg.settings.schema import Settings
from affseg.training.objectives import DESCRIPTOR_STEP, Objective, make_targets
from affseg.training.verdict import MIN_TO_COMPARE

#: Of more validation data than this many voxels, a fixed random part is used, so that scoring stays quick.
MAX_VOXELS = 2_500_000
_PIECE = {2: (512, 512), 3: (32, 256, 256)}
#: The validation loss is that of so many batches.
_LOSS_BATCHES = 4
_THRESHOLDS = (0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.95)
_FOREGROUNDS = (0.35, 0.65)
#: In logits, from the certainty that the training objects suggest.
_CERTAINTY_SHIFTS = (-4.0, -3.0, -2.0, -1.0, 0.0, 0.7, 1.4)
#: With more of their voxels unpainted than this, labels do not show the extra objects.
_MAX_UNPAINTED = 0.1


@dataclass(frozen=True)
class Piece:
    """A box to segment, with its ground truth as codes; only voxels that are not hidden are scored."""

    pair: Pair
    raw: NormalisedImage
    sample: int
    box: Box
    #: The part of the box that is not its margin.
    scored: Box
    truth: np.ndarray


@dataclass(frozen=True)
class ValidationResult:
    scores: Scores
    #: Higher is better: minus the VOI where objects fill the image, and otherwise the AP.
    metric: float
    #: The watershed settings that gave these scores.
    tuned: Choices


def metric_of(scores: Scores, *, objects_fill: bool) -> float:
    """The number by which models are compared. Higher is better."""
    return -scores.voi if objects_fill else (scores.ap50 + scores.ap[0.7]) / 2


def pieces_of_survey(
    survey: Survey, percentiles: tuple[float, float], contrast: Contrasts, facts: DataFacts
) -> list[Piece]:
    """Pieces of separate validation data."""
    raws = [NormalisedImage(pair.raw, percentiles, contrast) for pair in survey.pairs]
    labelled = [key for key, block in survey.blocks.items() if len(block.ids)]
    shape = (1, 512, 512) if facts.single_planes and survey.facts().single_planes else _PIECE[len(survey.grid)]
    tiles = [pair.region.split(shape) for pair in survey.pairs]
    keys = sorted({(n, sample, tile) for n, sample, cell in labelled for tile in tiles[n] if (tile & cell).size})
    shuffled = (keys[i] for i in np.random.default_rng(0).permutation(len(keys)))
    return _read_pieces(survey.pairs, raws, shuffled, (0,) * len(shape), facts)


def held_back_pieces(
    pairs: Sequence[Pair], raws: Sequence[NormalisedImage], cells: Iterable[BlockKey], facts: DataFacts
) -> list[Piece]:
    """Pieces around held-back cells, with a margin in which the objects that they cut are seen whole."""
    margin = [min(round(size / 2), 32) for size in facts.object_size]
    if facts.single_planes:
        margin[0] = 0
    # The cells of a large volume may each exceed the limit by far.
    keys = (
        (number, sample, part)
        for number, sample, cell in cells
        for part in (cell.split(_PIECE[len(cell.shape)]) if cell.size > MAX_VOXELS else [cell])
    )
    return _read_pieces(pairs, raws, keys, margin, facts)


class Validator:
    """Scores models on fixed pieces of validation data."""

    def __init__(self, pieces: Sequence[Piece], facts: DataFacts, chosen: Collection[str], monitor: Monitor) -> None:
        """`chosen` holds the keys of the settings that the user chose, which are not tuned."""
        self.pieces = pieces
        self._facts, self._chosen, self._monitor = facts, chosen, monitor
        self.objects = sum(len(np.unique(piece.truth[piece.truth > 0])) for piece in pieces)
        self.voxels = sum(piece.box.size for piece in pieces)
        unpainted = sum(np.count_nonzero(piece.truth == UNPAINTED) for piece in pieces)
        scored = sum(np.count_nonzero(piece.truth != HIDDEN) for piece in pieces)
        #: Whether the pieces are labelled completely, so that extra objects count.
        self.is_complete = bool(unpainted <= _MAX_UNPAINTED * scored)
        #: The raw and codes of the patches for the loss, by the shape and number of patches in a batch.
        self._patches: dict[tuple[Shape, int], list[tuple[np.ndarray, np.ndarray]]] = {}

    @property
    def noise(self) -> float:
        """About how far two equally good models differ in their metric on this many objects."""
        return 0.4 / math.sqrt(max(self.objects, 1))

    def validate(self, model: Model, *, thorough: bool = False) -> ValidationResult:
        """Score `model` with the best LUT that its fragments allow. If `thorough`, try other fragments too."""
        quiet = self._monitor.quiet()
        settings = model.settings
        predictions = [
            lift_to_3d(NetworkPredictor(model, p.raw, quiet).predict(p.box, p.sample), settings) for p in self.pieces
        ]
        best = self._tune_lut(predictions, settings)
        if thorough and not settings.data.objects_fill:
            for value in self._options("segment.foreground", _FOREGROUNDS, settings):
                other = self._tune_lut(predictions, apply(settings, {"segment.foreground": value}))
                best = other if other.metric > best.metric + self.noise / 2 else best
        return best

    @torch.no_grad()
    def loss(self, model: Model, objective: Objective, *, sparse: bool) -> float:
        """The loss of training's `objective`, on fixed patches of the pieces that are not augmented."""
        settings, voxel_size = model.settings, self._facts.voxel_size
        key = settings.training.patch, settings.training.batch
        if key not in self._patches:
            rng = np.random.default_rng(0)
            self._patches = {key: [_draw_patches(self.pieces, *key, rng) for _ in range(_LOSS_BATCHES)]}
        losses = []
        for batch in self._patches[key]:
            raw, codes = (to_device(array, model.device) for array in batch)
            raw = raw.contiguous(memory_format=memory_format(model.device, settings.ndim))
            targets = make_targets(codes, settings, voxel_size, sparse=sparse, descriptor_step=DESCRIPTOR_STEP)
            losses.append(objective.loss(model.network, raw, targets))
        return float(torch.stack(losses).mean())

    def _options(self, key: str, values: Iterable[float], settings: Settings) -> list[float]:
        may_tune = key not in self._chosen and self.objects >= MIN_TO_COMPARE
        return [value for value in values if may_tune and value != value_of(settings, key)]

    def _tune_lut(self, predictions: Sequence[Prediction], settings: Settings) -> ValidationResult:
        graphs: list[tuple[FragmentGraph, Overlaps]] = []
        for piece, prediction in zip(self.pieces, predictions, strict=True):
            self._monitor.check()
            fragments = fragments_of(prediction, settings)
            graphs.append((graph_of(fragments, prediction), Overlaps.count(piece.truth, fragments)))

        def evaluate(key: str, value: float) -> ValidationResult:
            tried = apply(settings, {key: value})
            merged = [
                overlaps.merged(object_lut(graph, settings_for_box(tried, piece.box.shape)))
                for piece, (graph, overlaps) in zip(self.pieces, graphs, strict=True)
            ]
            scores = score(merged)
            metric = metric_of(scores, objects_fill=tried.data.objects_fill)
            return ValidationResult(scores, metric, {f"segment.{name}": v for name, v in tried.segment})

        for key, usual, values in self._sweeps(settings):
            tried = sorted([value_of(settings, key), *self._options(key, values, settings)])
            results = [evaluate(key, value) for value in tried]
            # A value is judged with its neighbours, since a lone peak beside a cliff rarely holds on other data.
            smoothed = np.convolve(np.pad([r.metric for r in results], 1, "edge"), [0.2, 0.6, 0.2], "valid")
            # And the further it lies from the usual one, the more it must gain.
            distance = np.abs(np.subtract(tried, usual)) / max(usual, 1e-9)
            best = results[int(np.argmax(smoothed - self.noise * distance))]
            settings = apply(settings, best.tuned)
        return best

    def _sweeps(self, settings: Settings) -> Iterator[tuple[str, float, Sequence[float]]]:
        """The settings that change only the LUT, each with its usual value and the values to try."""
        fills, certainty = settings.data.objects_fill, settings.segment.certainty
        yield "segment.threshold", default_threshold(fills, self._facts), _THRESHOLDS
        # Labels that hide extra objects would always favour keeping more, and sections say little about volumes.
        if fills or (self.is_complete and not self._facts.single_planes):
            size = default_min_size(self._facts, fills)
            yield "segment.min_size", size, (size // 2, size, 2 * size)
        if self.is_complete and not fills:
            yield "segment.certainty", certainty, [shifted_certainty(certainty, n) for n in _CERTAINTY_SHIFTS]


def _draw_patches(
    pieces: Sequence[Piece], patch: Shape, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Raw (count, channels, *patch) and codes (count, *patch), around random voxels of objects."""
    raws, all_codes = [], []
    for number in rng.integers(len(pieces), size=count):
        piece, whole = pieces[number], pieces[number].raw.image.box
        voxel = np.unravel_index(rng.choice(np.flatnonzero(piece.truth > 0)), piece.truth.shape)
        box = Box.around(np.add(voxel, piece.box.start), with_z(patch, len(voxel), 1)).moved_into(whole)
        padding = [(part.start, n - part.stop) for part, n in zip((box & whole).within(box), box.shape, strict=True)]
        raw = np.pad(piece.raw.read(box & whole, piece.sample)[0], [(0, 0), *padding], "symmetric")
        codes = np.full(box.shape, HIDDEN, np.int32)
        codes[(box & piece.box).within(box)] = piece.truth[(box & piece.box).within(piece.box)]
        raws.append(raw.reshape(-1, *patch))
        all_codes.append(codes.reshape(patch))
    return np.stack(raws), np.stack(all_codes)


def _read_pieces(
    pairs: Sequence[Pair],
    raws: Sequence[NormalisedImage],
    keys: Iterable[BlockKey],
    margin: Sequence[int],
    facts: DataFacts,
) -> list[Piece]:
    pieces: list[Piece] = []
    for number, sample, cell in keys:
        if sum(piece.box.size for piece in pieces) + cell.size / 2 > MAX_VOXELS and pieces:
            break
        pair = pairs[number]
        box = cell.grow(margin) & pair.raw.box
        if not (cell & box).size:
            continue
        codes = pair.read_codes(box, sample)
        codes[np.isin(codes, [UNFINISHED, *map(pair.coder.code_of, pair.accepted)])] = HIDDEN
        # A crop can cut an object into parts that nothing within it could join.
        whole = np.where(codes > 0, label(np.maximum(codes, 0)).astype(np.int32), codes)
        truth, inner = np.full_like(whole, HIDDEN), (cell & box).within(box)
        truth[inner] = whole[inner]
        total, inside = (
            np.bincount(np.maximum(a, 0).ravel(), minlength=max(whole.max(), 0) + 1) for a in (whole, truth)
        )
        is_sliver = inside < np.minimum(total / 2, facts.small_object)
        truth[(truth > 0) & is_sliver[np.maximum(truth, 0)]] = HIDDEN
        truth[~raws[number].read(box, sample)[1]] = HIDDEN
        if (truth > 0).any():
            pieces.append(Piece(pair, raws[number], sample, box, cell & box, truth))
    return pieces
