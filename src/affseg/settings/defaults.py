"""Choosing the settings that the user left alone, from the size of objects and voxels."""

import bisect
import math
from dataclasses import dataclass

from affseg.errors import InputError
from affseg.geometry import Shape, round_up, with_z
from affseg.settings import layout
from affseg.settings.choices import FIELDS, Choices, apply, format_value, has_trait, value_of
from affseg.settings.schema import Settings, TypicalObject


@dataclass(frozen=True)
class DataFacts:
    """What the labels say about the data. Tuples have one entry for each spatial axis of the images."""

    shape: Shape  #: of the largest labelled region
    voxel_size: tuple[float, ...]
    calibrated: bool
    object_size: tuple[float, ...]  #: the typical diameter, in voxels
    small_object: int  #: the voxels of an object at the tenth percentile
    objects: int
    objects_fill: bool
    single_planes: bool  #: whether hardly any object continues from one plane to the next
    median_object: float = 1.0  #: the voxels of the median object, which on single planes is a section
    sparse: bool = False  #: whether only some objects are painted, among unpainted ones

    @property
    def plane_spacing(self) -> float:
        """How many pixels apart the planes lie. Without a voxel size, objects are taken to be round."""
        if len(self.shape) == 2:
            return 1.0
        return self.voxel_size[0] / self.voxel_size[-1] if self.calibrated else self.diameter / self.object_size[0]

    @property
    def diameter(self) -> float:
        """The typical diameter within a plane, in pixels."""
        return math.sqrt(self.object_size[-1] * self.object_size[-2])

    @property
    def planes_per_object(self) -> float:
        """How many planes the median object spans. If only its sections are labelled, it is taken to be round."""
        if len(self.shape) == 2:
            return 1.0
        if not self.single_planes:
            return max(self.object_size[0] * math.pi / 4, 1)
        return max(self.diameter / self.plane_spacing if self.calibrated else self.diameter / 2, 1)

    @property
    def typical(self) -> TypicalObject:
        if self.single_planes:
            return TypicalObject(size=self.median_object * self.planes_per_object, area=self.median_object)
        return TypicalObject(size=self.median_object, area=self.median_object / self.planes_per_object)


#: A step of the standard effort on the two cores where the efforts were compared, by the network's axes.
_CPU_STEP_SECONDS = {2: 1 / 38, 3: 1 / 18}
#: Training without a time limit is taken to last about this long.
_DEFAULT_SECONDS = 120
#: A larger network or batch is taken wherever it makes a step no more than this much slower.
_TOLERATED_SLOWING = 1.5
LARGE_BATCH_FACTOR = 4


@dataclass(frozen=True)
class StepTimes:
    """The seconds that a training step was measured to take on a GPU, for a network with `ndim` axes."""

    ndim: int
    standard: float
    thorough: float
    large_batch: float  #: the thorough effort, with `LARGE_BATCH_FACTOR` times its batch

    @property
    def batch_factor(self) -> int:
        """How many times the usual batch the device takes in little more time."""
        each_further = (self.large_batch - self.thorough) / (LARGE_BATCH_FACTOR - 1)
        for factor in (LARGE_BATCH_FACTOR, 2):
            if self.thorough + (factor - 1) * each_further < _TOLERATED_SLOWING * self.thorough:
                return factor
        return 1


@dataclass(frozen=True)
class _Effort:
    width: int
    growth: float
    extra_levels: int  #: in 2D
    patch_factor: float  #: for thick sections
    batch: int  #: in 2D
    learning_rate: float  #: the fewer the steps, the larger they should be
    #: Whether to use the augmentation that makes learning harder at first, and pays only after some hundred steps.
    distorts: bool


_EFFORTS = {
    "quick": _Effort(16, 1.5, 0, 1, 3, 0.018, distorts=False),
    "standard": _Effort(16, 2, 0, 1, 4, 0.01, distorts=True),
    "thorough": _Effort(32, 1.5, 1, 4 / 3, 4, 0.007, distorts=True),
}


DISTORTIONS = ("rotation", "zoom", "elastic", "noise", "blur")
#: A network soon knows fewer objects than this by heart, unless they are changed more strongly.
FEW_OBJECTS = 100
#: Objects that span fewer planes than this have no shape along z by which to tell them apart.
MIN_PLANES_FOR_SHAPE = 3
STRONGER = {
    "augment.warped_share": 0.85,
    "augment.zoom_strength": 0.6,
    "augment.elastic_strength": 5,
    "augment.contrast_strength": 0.6,
    "augment.brightness_strength": 0.2,
    "augment.gamma_strength": 0.5,
    "augment.noise_strength": 0.1,
    "augment.blur_strength": 1.5,
}


def default_effort(seconds: float | None, times: StepTimes | None = None) -> str:
    """The effort that learns most within the training time: on the GPU that has these `times`, or else on a CPU."""
    cpu_seconds = seconds or _DEFAULT_SECONDS
    if times:
        cpu_seconds *= _CPU_STEP_SECONDS[times.ndim] / times.standard
    if cpu_seconds < 25:
        return "quick"
    is_as_fast = times is not None and times.thorough < _TOLERATED_SLOWING * times.standard
    return "thorough" if cpu_seconds >= 300 or is_as_fast else "standard"


def learns_by_plane(facts: DataFacts, choices: Choices) -> bool:
    return len(facts.shape) == 3 and choices.get("data.by_plane", facts.single_planes)


def network_ndim(facts: DataFacts, choices: Choices) -> int:
    return 2 if learns_by_plane(facts, choices) else len(facts.shape)


def choose_settings(
    facts: DataFacts, choices: Choices, *, times: StepTimes | None = None, seconds: float | None = None
) -> Settings:
    """The settings of a new training run: the user's `choices`, and defaults that suit them and the data."""
    effort_name = choices.get("network.effort", default_effort(seconds, times))
    effort = _EFFORTS[effort_name]
    by_plane, ndim = learns_by_plane(facts, choices), network_ndim(facts, choices)
    spacing = with_z((1.0, 1.0), ndim, z=facts.plane_spacing)
    thick = ndim == 3 and choices.get("data.thick_planes", spacing[0] > 3)
    grown = choices.get("targets.grow_boundary", int(facts.diameter >= 8))
    fills = choices.get("data.objects_fill", facts.objects_fill)
    # More and smaller patches teach more in a step, unless they are full of labelled tissue anyway.
    small_patches = not thick and (not fills or (facts.sparse and ndim == 2))
    usual_batch, larger_batch = (effort.batch, 2 * effort.batch) if ndim == 2 else (2, 3)
    batch = larger_batch if small_patches else usual_batch
    derived = {
        **_fill_dependent(fills, facts),
        "data.thick_planes": facts.planes_per_object < MIN_PLANES_FOR_SHAPE if by_plane else thick,
        "data.percentiles": (1.0, 99.0) if facts.objects_fill else (1.0, 99.8),
        "network.effort": effort_name,
        **_network(facts, spacing, effort, choices),
        "targets.long_offsets": _long_offsets(facts, spacing),
        "targets.grow_boundary": grown,
        "targets.descriptor_sigma": float(f"{min(max(facts.diameter / 3, 2), 12) * facts.voxel_size[-1]:.2g}"),
        **{f"augment.{name}": effort.distorts for name in DISTORTIONS},
        **(STRONGER if facts.objects < FEW_OBJECTS and ndim == 2 else {}),
        "augment.slipped_planes": thick,
        "augment.missing_planes": thick,
        "training.batch": batch * (times.batch_factor if times else 1),
        "training.learning_rate": effort.learning_rate,
        "snapshots.interval": 10 if ndim == 2 or times else 30,
        "segment.seeds": "distance" if grown else "mutex",
        "segment.min_size": default_min_size(facts, fills),
    }
    settings = apply(Settings(typical=facts.typical), derived | choices | {"data.by_plane": by_plane})
    layout.check_network(settings, ndim)
    if "training.patch" not in choices:
        settings = apply(settings, {"training.patch": _patch(facts, spacing, settings, small_patches)})
    layout.check_patch(settings)
    layout.check_descriptors(settings, facts.voxel_size)
    return settings


def resume_settings(trained: Settings, facts: DataFacts, choices: Choices) -> Settings:
    """The settings for resuming a training that used `trained`."""
    derived = changes_for_labels(trained, facts, choices)
    if not _EFFORTS[trained.network.effort].distorts:
        # They were left out, and the rate raised, only because time was short.
        derived |= {f"augment.{name}": True for name in DISTORTIONS}
        derived["training.learning_rate"] = min(trained.training.learning_rate, _EFFORTS["standard"].learning_rate)
    settings = apply(trained, derived | choices)
    for key in FIELDS:
        if has_trait(key, "fixed") and value_of(settings, key) != value_of(trained, key):
            raise InputError(
                f"This project's network was trained with {key} = {format_value(value_of(trained, key))}, "
                "which cannot change afterwards. Put it back, start training over, or use a new project."
            )
    layout.check_patch(settings)
    layout.check_descriptors(settings, facts.voxel_size)
    return settings


def changes_for_labels(settings: Settings, facts: DataFacts, choices: Choices) -> Choices:
    """New values for those `settings` of a running training that no longer suit its labels, unless chosen."""
    fills = choices.get("data.objects_fill", facts.objects_fill)
    changes = _fill_dependent(fills, facts) if fills != settings.data.objects_fill else {}
    usual = default_min_size(facts, fills)
    # Up to twice that, it may have been tuned.
    if settings.segment.min_size > 2 * usual + 1:
        changes["segment.min_size"] = usual
    return {key: choices.get(key, value) for key, value in changes.items()}


def _fill_dependent(objects_fill: bool, facts: DataFacts) -> Choices:
    """The settings that change with whether objects fill the image, and that a trained network can still take."""
    return {
        "data.objects_fill": objects_fill,
        "targets.contact_weight": 1.0 if objects_fill else 4.0,
        # A few painted cells of a tissue show little boundary for all their inside.
        "targets.balance": objects_fill and facts.sparse,
        "segment.threshold": default_threshold(objects_fill, facts),
        # Few background voxels are known then, which leaves the foreground a little too wide.
        "segment.foreground": 0.6 if facts.sparse else 0.5,
    }


def default_threshold(objects_fill: bool, facts: DataFacts | None = None) -> float:
    """The threshold before any tuning. On a background, a neck between fragments is likelier to be a boundary.

    Such objects are mostly convex, though less so in flat images, with their long cells. A network that has seen only
    a few painted objects is less sure of their insides.
    """
    if facts and facts.sparse:
        return 0.45 if objects_fill else 0.55
    if objects_fill:
        return 0.55
    return 0.65 if facts and len(facts.shape) == 2 else 0.75


def default_min_size(facts: DataFacts, objects_fill: bool) -> int:
    """A quarter of the voxels of a small labelled object. Sections of an object's tip are no measure of that."""
    if facts.single_planes and not objects_fill:
        return round(facts.typical.size / 10)
    if facts.sparse and not facts.single_planes:
        # People paint and correct the large objects first.
        return min(facts.small_object // 4, round(facts.median_object / 16))
    return facts.small_object // 4


def _network(facts: DataFacts, spacing: tuple[float, ...], effort: _Effort, choices: Choices) -> Choices:
    """Convolve across planes only once pixels have grown about as large as planes are thick; never pool thick ones."""
    # Thick sections are costly to see enough of, and lose little from coarse pooling within their planes.
    large = 40 if spacing[0] > 3 else 100
    step = (1, 2, 4)[bisect.bisect((10, large), facts.diameter)]
    depth = (3 if facts.diameter / step < 32 else 4) + (effort.extra_levels if len(spacing) == 2 else 0)
    # A stem that pools more must carry more detail in its maps; the deepest level stays about as wide.
    width = effort.width + 8 if step == 4 else effort.width
    growth = round(effort.growth * math.sqrt(effort.width / width), 1)
    for key, levels_more in (("network.kernels", 0), ("network.pooling", 1)):
        depth = len(choices[key]) + levels_more if key in choices else depth
    depth = choices.get("network.depth", depth)
    stem = tuple(step if size < 1.5 else 1 for size in spacing)
    sizes = [size * factor for size, factor in zip(spacing, stem, strict=True)]
    planes_left = facts.shape[-len(spacing)] / stem[0]
    pooling, kernels = [], []
    for _ in range(depth):
        kernels.append(tuple(3 if size <= 2 * sizes[-1] else 1 for size in sizes))
        factors = [2 if size <= 1.5 * sizes[-1] else 1 for size in sizes]
        if len(sizes) == 3 and (planes_left < 4 or spacing[0] > 3):
            factors[0] = 1
        pooling.append(tuple(factors))
        sizes, planes_left = [size * f for size, f in zip(sizes, factors, strict=True)], planes_left / factors[0]
    if spacing[0] > 3:
        # Thick sections differ so much that mixing them before any edge has been found slows learning.
        kernels[0] = (1, 3, 3)
    # However thick the planes, the deepest level looks across them, or no affinity across them could be learned.
    kernels[-1] = (3,) * len(spacing)
    shape = {
        "width": width,
        "growth": growth,
        "depth": depth,
        "stem": stem,
        "pooling": pooling[:-1],
        "kernels": kernels,
    }
    return {f"network.{name}": value for name, value in shape.items()}


def _long_offsets(facts: DataFacts, spacing: tuple[float, ...]) -> list[Shape]:
    far = min(max(facts.diameter / 3, 4), 16)
    offsets = []
    for distance in (math.sqrt(far), far):
        for axis, size in enumerate(spacing):
            voxels = max(round(distance / size), 2 if distance == far else 0)
            if voxels > 1 and voxels < facts.shape[axis - len(spacing)]:
                offsets.append(tuple(-voxels * (a == axis) for a in range(len(spacing))))
    return list(dict.fromkeys(offsets))


def _patch(facts: DataFacts, spacing: tuple[float, ...], settings: Settings, is_small: bool) -> Shape:
    step, factor = settings.network.stem[-1], _EFFORTS[settings.network.effort].patch_factor
    side = 48.0 * min(step, 2)
    wanted: tuple[float, ...]
    if is_small:
        wanted = (max(32 * step, 48),) * 2 if len(spacing) == 2 else (16, *(max(16 * step, 32),) * 2)
    elif len(spacing) == 2:
        wanted = (max(side, 32 * step),) * 2
    elif spacing[0] > 3:
        wanted = (round(6 * factor), side * factor, side * factor)
    else:
        side = 48 * step * (2 / 3 if spacing[0] >= 1.5 else 1 / 2)
        wanted = (side / max(spacing[0], 1), side, side)
    limits = zip(wanted, facts.shape[-len(wanted) :], layout.stride(settings.network), strict=True)
    fitted = (round_up(min(size, region), multiple) for size, region, multiple in limits)
    return tuple(map(max, fitted, layout.smallest_patch(settings)))
