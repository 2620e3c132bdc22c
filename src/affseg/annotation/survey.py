"""A summary of the labels, block by block: where they are, and what they say about the objects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from zlib import crc32

import numpy as np
from bioimage_cpp.distance import distance_transform
from bioimage_cpp.filters import gaussian_smoothing

from affseg.annotation.pair import Pair
from affseg.errors import InputError, NoObjectsError
from affseg.geometry import Box, Shape, with_z
from affseg.ops.codes import BACKGROUND, UNPAINTED
from affseg.progress import Monitor
from affseg.settings.defaults import DataFacts
from affseg.store.keys import key_text

#: The side, in pixels, of the squares within a plane by which labels are located.
SPOT = 16
#: Of larger labels, a seeded choice of this many blocks is used.
MAX_BLOCKS = 1024
#: Without known background, objects fill the image if the rest of it looks at least this much like them.
_MIN_RESEMBLANCE = 0.68
#: Fewer objects may be faint ones that were missed, and resemble a background. The image must then look this covered.
_FAIR_SAMPLE, _MIN_COVER = 20, 0.5
#: In pixels. Less background than this is no stroke.
_MIN_STROKE = 100

#: The number of a pair, a sample, and a cell of the block grid.
BlockKey = tuple[int, int, Box]
#: Without labels: the share of a sample of a pair that is covered by objects of a diameter in pixels.
CoverGuess = Callable[[Pair, int, float], float]


def block_grid(ndim: int) -> Shape:
    return (512, 512) if ndim == 2 else (8, 256, 256)


@dataclass(frozen=True)
class BlockSummary:
    ids: np.ndarray  #: the codes of the objects in the block
    sizes: np.ndarray  #: their voxels
    spots: np.ndarray  #: (n, axes): the first voxel of each spot with anything known in it
    objects: np.ndarray  #: (n,): how many objects lie in each spot, each counted by the share of it that does
    drawn: np.ndarray  #: (n,): the same count without accepted predictions, on which no model can be scored
    voxels: np.ndarray  #: (n,): the voxels of objects in each spot
    background: np.ndarray  #: (n,): the voxels of known background in each spot
    steps: np.ndarray  #: (2, axes): the steps from a voxel of an object to a neighbour, and those that leave the object
    gaps: np.ndarray  #: on one plane: known voxels, unpainted ones, then background by its distance from objects
    checksum: int
    resemblance: float | None  #: of the unpainted rest to the objects, where no background is known

    @classmethod
    def of(cls, codes: np.ndarray, start: Shape, accepted: Sequence[int], resemblance: float | None) -> BlockSummary:
        is_object = codes > 0
        inside = codes[is_object]
        ids, sizes = np.unique(inside, return_counts=True)
        share = np.zeros(codes.shape, np.float32)
        share[is_object] = (1 / sizes)[np.searchsorted(ids, inside)]
        objects, voxels, background = (_per_spot(a) for a in (share, is_object, codes == BACKGROUND))
        drawn = _per_spot(share * ~np.isin(codes, accepted)) if np.isin(ids, accepted).any() else objects
        used = voxels + background > 0
        return cls(
            ids=ids,
            sizes=sizes,
            spots=np.argwhere(used) * with_z((SPOT, SPOT), codes.ndim, z=1) + start,
            objects=objects[used],
            drawn=drawn[used],
            voxels=voxels[used],
            background=background[used],
            steps=np.transpose([_steps(codes, is_object, axis) for axis in range(codes.ndim)]),
            gaps=_gaps(codes),
            checksum=crc32(np.ascontiguousarray(codes).data),
            resemblance=resemblance,
        )


class Survey:
    """The summaries of every block of some pairs in which anything is labelled."""

    def __init__(self, pairs: Sequence[Pair], monitor: Monitor, guess_cover: CoverGuess | None = None) -> None:
        self.pairs, self._guess_cover = pairs, guess_cover
        self.grid = block_grid(len(pairs[0].raw.shape))
        self.blocks: dict[BlockKey, BlockSummary] = {}
        keys = [(n, sample, cell) for n, pair in enumerate(pairs) for sample, cell in pair.labelled_cells(self.grid)]
        if len(keys) > MAX_BLOCKS:
            keys = [keys[i] for i in np.random.default_rng(0).permutation(len(keys))]
        voxels = 0
        for done, key in enumerate(keys, 1):
            voxels += self.read(key)
            monitor.progress("Reading labels", done, len(keys))
            if voxels >= MAX_BLOCKS * key[2].size and done < len(keys):
                monitor.notice(f"The labels are very large, so a random {done / len(keys):.1%} of them is used.")
                break

    def read(self, key: BlockKey) -> int:
        """Summarise a block, anew if it was edited. Returns its voxels, or 0 if it has no objects."""
        number, sample, cell = key
        pair = self.pairs[number]
        box = cell & pair.raw.box
        codes = pair.read_codes(box, sample)
        resemblance = None
        if pair.sparse and (codes > 0).any() and not (codes == BACKGROUND).any():
            resemblance = _resemblance(pair.raw.read(box, sample), codes)
        summary = BlockSummary.of(codes, box.start, list(map(pair.coder.code_of, pair.accepted)), resemblance)
        self.blocks.pop(key, None)
        if len(summary.spots):
            self.blocks[key] = summary
        return box.size if len(summary.ids) else 0

    @property
    def checksum(self) -> int:
        """A checksum that changes when any label does."""
        return crc32(key_text(sorted((key, block.checksum) for key, block in self.blocks.items())).encode())

    def object_sizes(self) -> np.ndarray:
        """The voxels of each object."""
        images = {image: n for n, image in enumerate({key[:2] for key in self.blocks})}
        ids = [(images[key[:2]] << 32) + block.ids.astype(np.int64) for key, block in self.blocks.items()]
        sizes = np.concatenate([[], *(block.sizes for block in self.blocks.values())])
        return np.bincount(np.unique(np.concatenate([[], *ids]), return_inverse=True)[1], sizes)

    @property
    def has_objects(self) -> bool:
        return any(len(block.ids) for block in self.blocks.values())

    def require_objects(self) -> None:
        if not self.has_objects:
            pair = self.pairs[0]
            where = " inside the mask" if pair.mask and not pair.sparse else ""
            raise NoObjectsError(
                f"The labels {pair.labels.name} are empty: there is no object{where}. "
                "Paint a few objects, each with an id of its own, or choose other labels."
            )

    def require_numbers(self) -> None:
        """Refuse a raw image that is NaN, which is masked, or blank wherever an object is labelled."""
        fault = "NaN"
        for number, sample, cell in (key for key, block in self.blocks.items() if len(block.ids)):
            pair = self.pairs[number]
            box = cell & pair.raw.box
            raw = pair.raw.read(box, sample)
            is_finite = np.isfinite(raw).all(0)
            if is_finite[pair.read_codes(box, sample) > 0].any():
                values = raw[:, is_finite]
                if (values != values[:, :1]).any():
                    return
                fault = "blank"
        raise InputError(
            f"{self.pairs[0].raw.name} is {fault} wherever an object is labelled. "
            "Choose other channels or another image, or label objects where the image shows them."
        )

    def facts(self) -> DataFacts:
        self.require_objects()
        sizes, raw = self.object_sizes(), self.pairs[0].raw
        shape = tuple(map(max, zip(*(pair.region.shape for pair in self.pairs), strict=True)))
        steps, leaving = np.sum([block.steps for block in self.blocks.values()], axis=0)
        chords = np.maximum(steps, 1) / np.maximum(leaving, 1)
        # The mean chord of a disc is pi / 4 of its diameter.
        object_size = np.minimum(chords * 4 / np.pi, shape)
        return DataFacts(
            shape=shape,
            voxel_size=raw.voxel_size,
            calibrated=len(set(raw.voxel_size)) > 1 or raw.unit is not None,
            object_size=tuple(map(float, object_size)),
            # One id that is used for many objects must not pass for one large object.
            small_object=int(min(np.percentile(sizes, 10), object_size.prod())),
            objects=len(sizes),
            objects_fill=self._objects_fill(object_size[-2:].mean()),
            single_planes=len(shape) == 3 and bool(chords[0] < 1.2),
            median_object=float(np.median(sizes)),
            sparse=self._is_sparse,
        )

    @property
    def _is_sparse(self) -> bool:
        """Whether much is unpainted beside the objects, which is not so on planes that are labelled completely."""
        known, unpainted = np.sum([block.gaps[:2] for block in self.blocks.values()], axis=0)
        return bool(unpainted > known / 4)

    def _objects_fill(self, diameter: float) -> bool:
        """Whether objects of `diameter` pixels fill the image, as in tissue, or lie on a background."""
        blocks = self.blocks.values()
        known, _, *by_distance = np.sum([block.gaps for block in blocks], axis=0)
        background = sum(by_distance)
        compared = [(block.resemblance, block.sizes.sum()) for block in blocks if block.resemblance is not None]
        if compared and not background:
            resemblances, voxels = zip(*compared, strict=True)
            return bool(np.average(resemblances, weights=voxels) > _MIN_RESEMBLANCE) and self._may_be_covered(diameter)
        # Membranes and narrow gaps lie close to an object; a true background does not.
        far = sum(by_distance[max(2, round(min(diameter / 8, 8))) + 1 :])
        # Strokes are small beside large objects, but keep clear of them.
        has_strokes = self._is_sparse and far > max(0.7 * background, _MIN_STROKE)
        return bool(far < 0.08 * known and not has_strokes)

    def _may_be_covered(self, diameter: float) -> bool:
        """False if few objects are labelled in a flat picture that shows much background."""
        if not self._guess_cover or len(self.grid) == 3 or len(self.object_sizes()) >= _FAIR_SAMPLE:
            return True
        number, sample, _ = min(self.blocks)
        # Whole octaves, so that the guess can be kept as painting goes on.
        return self._guess_cover(self.pairs[number], sample, 2.0 ** round(np.log2(diameter))) > _MIN_COVER


def _resemblance(raw: np.ndarray, codes: np.ndarray) -> float | None:
    """The overlap, in 0-1, of the histograms of the painted objects and of the unpainted rest.

    `raw` is (channels, *space). Of each channel's brightness and texture, the feature that separates them best counts.
    Of a volume, one plane is used.
    """
    if codes.ndim == 3:
        plane = np.argmax((codes > 0).sum((1, 2)))
        raw, codes = raw[:, plane], codes[plane]
    # With their membranes, the cells of a tissue are a fair sample of it.
    is_painted = distance_transform(codes <= 0) <= 3
    is_rest = (codes == UNPAINTED) & ~is_painted
    if not is_rest.any():
        return None
    overlaps = []
    for channel in np.nan_to_num(raw.astype(np.float32), posinf=0, neginf=0):
        brightness = gaussian_smoothing(channel, 1.4)
        for feature in (brightness, gaussian_smoothing(np.abs(channel - brightness), 3.0)):
            edges = np.quantile(feature[is_painted], [0.2, 0.4, 0.6, 0.8])
            painted, rest = (
                np.bincount(np.searchsorted(edges, feature[where]), minlength=5) / where.sum()
                for where in (is_painted, is_rest)
            )
            overlaps.append(np.minimum(painted, rest).sum())
    return float(min(overlaps))


def _per_spot(values: np.ndarray) -> np.ndarray:
    for axis in (-1, -2):
        values = np.add.reduceat(values, np.arange(0, values.shape[axis], SPOT), axis=axis, dtype=np.float32)
    return values


def _steps(codes: np.ndarray, is_object: np.ndarray, axis: int) -> tuple[int, int]:
    """The steps along `axis` from a voxel of an object, and those that leave it. The block's faces do not count."""
    codes, is_object = np.moveaxis(codes, axis, 0), np.moveaxis(is_object, axis, 0)
    differs = codes[1:] != codes[:-1]
    ends = is_object[1:], is_object[:-1]
    return sum(int(np.count_nonzero(end)) for end in ends), sum(int(np.count_nonzero(differs & end)) for end in ends)


def _gaps(codes: np.ndarray, farthest: int = 9) -> np.ndarray:
    plane = codes if codes.ndim == 2 else codes[np.argmax((codes >= 0).sum((1, 2)) + (codes > 0).any((1, 2)))]
    distance = distance_transform(plane <= 0) if (plane > 0).any() else np.full(plane.shape, farthest)
    counts = np.bincount(np.minimum(distance[plane == BACKGROUND], farthest).astype(int), minlength=farthest + 1)
    return np.array([np.count_nonzero(plane >= 0), np.count_nonzero(plane == UNPAINTED), *counts])
