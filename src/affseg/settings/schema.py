"""The declaration of every setting. Forms, `--set`, settings files and the reference page all come from here."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

from affseg.geometry import Shape, nearest_offsets

#: Raised whenever a stored setting changes its meaning.
SETTINGS_VERSION = 1
#: The most batches whose gradients can be accumulated in one step.
MAX_BATCHES = 256

Factors = tuple[Annotated[int, Field(ge=1, le=9)], ...]
PretrainingObjective = Literal["simulated", "contrastive", "denoising"]


def _setting(
    default: Any, title: str, text: str, *, unit: str = "", derived: bool = False, fixed: bool = False, **limits: Any
) -> Any:
    """A `derived` default follows from the data. A `fixed` setting cannot change once a network has been trained."""
    traits: dict[str, Any] = {"unit": unit, "derived": derived, "fixed": fixed}
    return Field(default, title=title, description=text, json_schema_extra=traits, **limits)


def _strength(default: float, maximum: float, title: str, unit: str, text: str, *, derived: bool = False) -> Any:
    """The strength of the augmentation that is declared before it. Its `title` continues that one's."""
    return _setting(default, title, text, unit=unit, derived=derived, ge=0, le=maximum)


class SettingsGroup(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class DataSettings(SettingsGroup):
    objects_fill: bool = _setting(
        False,
        "Objects fill the image",
        "On for tissue in which every pixel belongs to a cell: membranes are shared out among the objects. "
        "Off for objects on a background.",
        derived=True,
    )
    thick_planes: bool = _setting(
        False,
        "Thick planes",
        "Planes lie far apart, so boundaries are grown and fragments are made within each plane.",
        derived=True,
    )
    by_plane: bool = _setting(
        False,
        "Learn plane by plane",
        "For a volume that is labelled on single planes: train a 2D network, and link its planes into 3D objects.",
        derived=True,
        fixed=True,
    )
    whole_objects: bool = _setting(
        False,
        "Objects are complete in 3D",
        "Every object in sparse labels is painted on all its planes, so that its top and bottom can be learned too.",
    )
    percentiles: tuple[Annotated[float, Field(ge=0, le=100)], Annotated[float, Field(ge=0, le=100)]] = _setting(
        (1.0, 99.8),
        "Black and white at",
        "The percentiles of each image and channel that the network sees as 0 and 1.",
        unit="percentiles",
        derived=True,
        fixed=True,
    )


class NetworkSettings(SettingsGroup):
    effort: Literal["quick", "standard", "thorough"] = _setting(
        "standard",
        "Effort",
        "Quick learns the most in seconds, standard in a minute or two, and thorough in ten minutes or on a GPU.",
        derived=True,
        fixed=True,
    )
    width: int = _setting(
        16,
        "Width of the first level",
        "More feature maps can tell more patterns apart, and make every step slower.",
        unit="feature maps",
        derived=True,
        fixed=True,
        ge=2,
        le=256,
    )
    growth: float = _setting(
        2.0,
        "Widening at each level",
        "Each level has about this many times more maps.",
        unit="times",
        derived=True,
        fixed=True,
        ge=1,
        le=6,
    )
    depth: int = _setting(
        3,
        "Depth",
        "Each level doubles how far the network sees. It should see a whole object.",
        unit="levels",
        derived=True,
        fixed=True,
        ge=1,
        le=6,
    )
    stem: Factors = _setting(
        (2, 2),
        "Shrink the input by",
        "Pooling per axis before the finest level. 1 keeps all detail, and is several times slower than 2.",
        unit="times per axis",
        derived=True,
        fixed=True,
    )
    pooling: tuple[Factors, ...] = _setting(
        ((2, 2), (2, 2)),
        "Shrink between levels by",
        "Pooling per axis between each level and the next.",
        unit="times per axis",
        derived=True,
        fixed=True,
    )
    kernels: tuple[Factors, ...] = _setting(
        ((3, 3),) * 3,
        "Filter size at each level",
        "The odd kernel size per axis, for each level. Larger ones see further, and are slower.",
        unit="voxels",
        derived=True,
        fixed=True,
    )


class TargetSettings(SettingsGroup):
    long_offsets: tuple[tuple[Annotated[int, Field(ge=-255, le=255)], ...], ...] = _setting(
        ((-3, 0), (0, -3), (-9, 0), (0, -9)),
        "Long offsets",
        "Offsets in voxels for the long affinities. The nearest neighbour along each axis is always learned.",
        unit="voxels",
        derived=True,
        fixed=True,
    )
    grow_boundary: int = _setting(
        1,
        "Thicken boundaries by",
        "Voxels taken off each object's outline for training.",
        unit="voxels",
        derived=True,
        ge=0,
        le=8,
    )
    balance: bool = _setting(
        False, "Balance boundaries and insides", "Give rare boundaries as much weight as common insides.", derived=True
    )
    contact_weight: float = _setting(
        4.0,
        "Weight of touching objects",
        "How much more an edge between two objects counts than any other.",
        unit="times",
        derived=True,
        ge=1,
        le=100,
    )
    loss: Literal["bce", "mse"] = _setting("bce", "Loss function", "Binary cross-entropy, or mean squared error.")
    short_weight: float = _setting(
        1.0, "Weight of nearest affinities", "How much they count in the loss. They draw the boundaries.", gt=0, le=100
    )
    long_weight: float = _setting(
        1.0,
        "Weight of long affinities",
        "How much they count in the loss. They teach the shape of objects.",
        gt=0,
        le=100,
    )
    foreground_weight: float = _setting(
        0.5, "Weight of foreground", "How much telling objects from background counts in the loss.", gt=0, le=100
    )
    descriptor_weight: float = _setting(
        1.0,
        "Weight of shape descriptors",
        "How much it counts in the loss to describe the object around each pixel. 0 leaves that out.",
        ge=0,
        le=100,
    )
    descriptor_sigma: float = _setting(
        8.0,
        "Reach of shape descriptors",
        "The radius that a descriptor sums up, in the image's unit.",
        unit="image units",
        derived=True,
        gt=0,
    )
    class_weight: float = _setting(
        1.0, "Weight of classes", "How much the classes count in the loss, if any are marked.", gt=0, le=100
    )


class AugmentSettings(SettingsGroup):
    mirror: bool = _setting(True, "Mirror", "Flip each axis.")
    mirror_strength: float = _strength(0.5, 1, "chance", "%", "The chance that an axis is flipped.")
    transpose: bool = _setting(True, "Swap axes", "Shuffle the axes that have the same voxel size.")
    transpose_strength: float = _strength(1.0, 1, "chance", "%", "The chance that the axes are shuffled.")
    warped_share: float = _setting(
        0.6,
        "Patches to rotate, zoom and bend",
        "The share of patches that are rotated, zoomed and bent. The others stay as sharp as real images are.",
        unit="%",
        derived=True,
        ge=0,
        le=1,
    )
    rotation: bool = _setting(True, "Rotate", "Rotate in plane.", derived=True)
    rotation_strength: float = _strength(45.0, 180, "up to", "°", "The largest angle, in degrees.")
    zoom: bool = _setting(True, "Zoom", "Enlarge or shrink in plane.", derived=True)
    zoom_strength: float = _strength(
        0.25, 2, "up to", "%", "The largest change: 0.25, or 25%, is a factor of 1.25 either way.", derived=True
    )
    elastic: bool = _setting(True, "Bend", "Bend the picture smoothly: an elastic deformation.", derived=True)
    elastic_strength: float = _strength(2.0, 16, "up to", "px", "The largest displacement, in pixels.", derived=True)
    contrast: bool = _setting(True, "Change contrast", "Multiply the intensities.")
    contrast_strength: float = _strength(
        0.3, 4, "up to", "%", "The largest change: 0.3, or 30%, is a factor of 1.3 either way.", derived=True
    )
    brightness: bool = _setting(True, "Change brightness", "Add to the intensities.")
    brightness_strength: float = _strength(
        0.1, 1, "up to", "%", "The largest shift, as a share of the normalised range.", derived=True
    )
    gamma: bool = _setting(True, "Change gamma", "Brighten or darken the middle tones.")
    gamma_strength: float = _strength(
        0.25, 2, "up to", "%", "The largest change: 0.25, or 25%, is an exponent of 1.25 or its inverse.", derived=True
    )
    noise: bool = _setting(True, "Add noise", "Add Gaussian noise to some patches.", derived=True)
    noise_strength: float = _strength(
        0.05, 1, "up to", "%", "The largest standard deviation, as a share of the normalised range.", derived=True
    )
    blur: bool = _setting(True, "Blur", "Blur some patches in plane.", derived=True)
    blur_strength: float = _strength(1.0, 4, "up to", "px", "The largest sigma, in pixels.", derived=True)
    slipped_planes: bool = _setting(
        False, "Shift planes", "Shift single planes, as badly aligned sections are.", derived=True
    )
    slipped_planes_strength: float = _strength(4.0, 32, "up to", "px", "The largest shift, in pixels.")
    missing_planes: bool = _setting(False, "Blank planes", "Blank single planes, as lost sections are.", derived=True)
    missing_planes_strength: float = _strength(0.01, 0.5, "chance", "%", "The chance that a plane is blanked.")


class TrainingSettings(SettingsGroup):
    patch: tuple[Annotated[int, Field(ge=1, le=2048)], ...] = _setting(
        (96, 96), "Patch size", "Voxels per axis in one training example.", unit="voxels", derived=True
    )
    batch: int = _setting(
        4, "Batch size", "Patches that pass through the network at once.", unit="patches", derived=True, ge=1, le=256
    )
    accumulate: int = _setting(
        1,
        "Update the weights every",
        "Batches whose gradients add up to one step.",
        unit="batches",
        ge=1,
        le=MAX_BATCHES,
    )
    optimiser: Literal["muon", "adamw", "adam", "radam", "sgd"] = _setting(
        "muon", "Optimiser", "How weights are updated. Muon needs about half as many steps as the others."
    )
    learning_rate: float = _setting(
        0.01,
        "Learning rate",
        "The size of an update. Lower it if the loss jumps about or grows.",
        derived=True,
        gt=0,
        le=10,
    )
    weight_decay: float = _setting(0.01, "Weight decay", "How strongly weights are pulled to zero.", ge=0, le=1)
    schedule: Literal["constant", "cosine", "exponential"] = _setting(
        "constant",
        "Learning rate over time",
        "Cosine and exponential lower the learning rate to a hundredth, over the budget or else the decay steps. "
        "Constant lowers it only in the second half of a time limit.",
    )
    decay_steps: int = _setting(
        10_000,
        "Lower the rate over",
        "The length of the schedule when training has no budget.",
        unit="steps",
        ge=1,
        le=10**9,
    )
    mixed_precision: bool = _setting(
        True, "Use 16-bit numbers where faster", "Train with 16-bit numbers on devices that are faster with them."
    )
    freeze_encoder: bool = _setting(
        False,
        "Keep the first half as it is",
        "Freeze the encoder of a network that has learned before, and train only the rest.",
    )
    keep_checkpoints: int = _setting(
        3, "Checkpoints kept", "Beyond this many, the oldest checkpoint is deleted.", ge=1, le=1000
    )
    seed: int = _setting(0, "Random seed", "Fixes the first weights and every random draw.", ge=0, le=2**31 - 1)


class PretrainSettings(SettingsGroup):
    objective: PretrainingObjective = _setting(
        "simulated",
        "Learn from",
        "Simulated: outline made-up objects on the background of your images. Contrastive: recognise a point in two "
        "changed views. Denoising: remove added noise.",
    )
    diameter: float = _setting(
        30.0,
        "Object size",
        "About how many pixels your objects are across. It shapes the network.",
        unit="px",
        ge=4,
        le=500,
    )
    objects: Literal["both", "separate", "filling"] = _setting(
        "both", "Simulate", "Separate objects on a background, as nuclei are, or cells that fill the image."
    )


class ValidationSettings(SettingsGroup):
    share: float = _setting(
        0.15,
        "Labels held back for scoring",
        "The share of the labels kept for scoring, without validation data.",
        unit="%",
        ge=0,
        le=0.5,
    )
    interval: int = _setting(
        0,
        "Score every",
        "In steps. 0 chooses them so that scoring takes a small part of the time.",
        unit="steps",
        ge=0,
        le=10**9,
    )
    patience: int = _setting(
        8,
        "Stop after",
        "Without a budget, stop after this many scores in a row that are no better.",
        unit="scores without gain",
        ge=1,
        le=10**6,
    )
    min_change: float = _setting(
        0.005, "Smallest gain that counts", "A smaller change of the score does not count.", ge=0, le=10
    )


class SnapshotSettings(SettingsGroup):
    interval: float = _setting(
        10.0,
        "Take a snapshot every",
        "In seconds. 0 takes snapshots only on demand.",
        unit="s",
        derived=True,
        ge=0,
        le=86_400,
    )
    keep: int = _setting(12, "Snapshots kept", "Beyond this many, earlier snapshots are thinned out.", ge=1, le=1000)


class SegmentSettings(SettingsGroup):
    threshold: float = _setting(
        0.5,
        "Merge or split",
        "Fragments join when their mean affinity is above this. Lower merges more, higher splits more.",
        derived=True,
        ge=0,
        le=1,
    )
    foreground: float = _setting(
        0.5,
        "Foreground threshold",
        "Voxels that are less likely than this to lie in an object are background.",
        derived=True,
        ge=0,
        le=1,
    )
    certainty: float = _setting(
        0.0,
        "Least certainty",
        "An object is dropped unless its affinities are above this somewhere; a small one needs more. "
        "Raise it to lose specks.",
        derived=True,
        ge=0,
        le=1,
    )
    seeds: Literal["distance", "mutex"] = _setting(
        "distance",
        "Fragment seeds",
        "Fragments grow from the points farthest from a boundary, or from the segments of a mutex watershed, "
        "which is several times slower but needs no grown boundaries.",
        derived=True,
    )
    min_size: int = _setting(
        8,
        "Smallest object",
        "Objects with fewer voxels are removed, or join a neighbour.",
        unit="voxels",
        derived=True,
        ge=0,
        le=10**9,
    )


class TypicalObject(SettingsGroup):
    """The median labelled object, with which found objects are compared. It is measured, and is no setting."""

    size: float = Field(gt=0)  #: in voxels
    area: float = Field(gt=0)  #: of its section with a plane, in pixels


class Settings(SettingsGroup):
    data: DataSettings = Field(default=DataSettings(), title="Data")
    network: NetworkSettings = Field(default=NetworkSettings(), title="Network")
    targets: TargetSettings = Field(default=TargetSettings(), title="Targets")
    augment: AugmentSettings = Field(default=AugmentSettings(), title="Augmentation")
    training: TrainingSettings = Field(default=TrainingSettings(), title="Training")
    pretrain: PretrainSettings = Field(default=PretrainSettings(), title="Pretraining")
    validation: ValidationSettings = Field(default=ValidationSettings(), title="Scoring")
    snapshots: SnapshotSettings = Field(default=SnapshotSettings(), title="Snapshots")
    segment: SegmentSettings = Field(default=SegmentSettings(), title="Watershed")
    #: None for a model of format 1 or of another program, whose objects are made without it.
    typical: TypicalObject | None = None

    @model_serializer(mode="wrap")
    def _without_absent(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Settings of format 1 are written and hashed as they always were."""
        return {name: value for name, value in serialise(self).items() if value is not None}

    @property
    def ndim(self) -> int:
        """The spatial axes of the network, which are 2 for a volume that is learned plane by plane."""
        return len(self.network.stem)

    @property
    def has_flat_fragments(self) -> bool:
        """Whether each fragment of a volume lies in one plane."""
        data = self.data
        return data.thick_planes or (data.by_plane and (data.objects_fill or self.typical is None))

    @property
    def offsets(self) -> tuple[Shape, ...]:
        """One offset for each affinity channel: the nearest neighbours first, in axis order."""
        return (*nearest_offsets(self.ndim), *self.targets.long_offsets)
