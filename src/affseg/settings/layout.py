"""The network's geometry (widths, stride, halo), and the checks that the settings fit together."""

import math
from collections.abc import Sequence

from affseg.errors import InputError
from affseg.geometry import Shape, format_shape, round_up
from affseg.settings.schema import NetworkSettings, Settings

#: Normalised raw is clipped to these, since hot pixels would otherwise swamp the gradients.
RAW_LIMITS = (-4, 8)

_MAX_MAPS = 2048
#: These bound the memory that a network takes on the smallest image, which the size of its file does not.
_MAX_POOLED, _MAX_HALO, _MAX_SEEN = 2**18, 1024, 2**30
_MAX_LONG_OFFSETS = 64
#: Far beyond any device. Where such a batch is tried, the system may end the process instead of refusing the memory.
_MAX_BATCH_VOXELS = 2**27
#: In pixels.
_MIN_SIGMA = 1e-3
_COPIES_OF_TARGETS, _COPIES_OF_MAPS = 5, 8


def widths(network: NetworkSettings) -> list[int]:
    """The feature maps at each level. Deeper ones are rounded to a multiple of 8, which processors take at once."""
    exact = (network.width * network.growth**level for level in range(1, network.depth))
    return [network.width, *(round(maps) if maps < 16 else 8 * round(maps / 8) for maps in exact)]


def stride(network: NetworkSettings) -> Shape:
    """The total pooling per axis. Inputs are multiples of it, and start on multiples of it."""
    return tuple(math.prod(along) for along in zip(network.stem, *network.pooling, strict=True))


def stem_kernel(network: NetworkSettings) -> Shape:
    """The first kernel: the voxels that it pools, and the finest level's reach on either side."""
    return tuple(step + size - 1 for step, size in zip(network.stem, network.kernels[0], strict=True))


def block_kernels(network: NetworkSettings, level: int) -> tuple[Shape, Shape]:
    """The two kernels of a level's residual blocks. If planes are never pooled, only the first looks across them."""
    kernel = network.kernels[level]
    return kernel, (1, *kernel[1:]) if len(kernel) == 3 and stride(network)[0] == 1 else kernel


def block_reach(network: NetworkSettings, level: int) -> Shape:
    """Per axis, how far one residual block sees, in the voxels of its level."""
    return tuple(first // 2 + second // 2 for first, second in zip(*block_kernels(network, level), strict=True))


def halo(network: NetworkSettings) -> Shape:
    """Per axis, how far from an output voxel the input can matter."""
    reaches = []
    for axis, step in enumerate(network.stem):
        reach = network.kernels[0][axis] // 2
        for level in range(network.depth):
            is_bottom = level == network.depth - 1
            reach += (1 if is_bottom else 2) * block_reach(network, level)[axis] * step
            step *= 1 if is_bottom else network.pooling[level][axis]
        reaches.append(reach + step - 1)
    return tuple(reaches)


def field_of_view(network: NetworkSettings) -> Shape:
    return tuple(2 * reach + 1 for reach in halo(network))


class InvalidNetwork(InputError):
    """Settings from which no network can be built. `advice` is for someone who can change them."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(cause, advice)
        self.cause, self.advice = cause, advice

    def __str__(self) -> str:
        return f"{self.cause}. {self.advice}".strip()


def check_network(settings: Settings, ndim: int) -> None:
    """Refuse a network or offsets that cannot be built for `ndim` spatial axes."""
    network = settings.network
    per_axis = {
        "network.stem": [network.stem],
        "network.pooling": network.pooling,
        "network.kernels": network.kernels,
        "targets.long_offsets": settings.targets.long_offsets,
    }
    for key, entries in per_axis.items():
        if any(len(entry) != ndim for entry in entries):
            raise InvalidNetwork(f"The network is {ndim}D, so each entry of {key} needs {ndim} numbers, one per axis")
    if (len(network.pooling), len(network.kernels)) != (network.depth - 1, network.depth):
        raise InvalidNetwork(
            f"A network.depth of {network.depth} needs {network.depth - 1} entries in network.pooling and "
            f"{network.depth} in network.kernels, not {len(network.pooling)} and {len(network.kernels)}"
        )
    if any(size % 2 == 0 for kernel in network.kernels for size in kernel):
        raise InvalidNetwork("The sizes in network.kernels must be odd, such as 1, 3 or 5")
    if widths(network)[-1] > _MAX_MAPS:
        raise InvalidNetwork(
            f"The deepest level would have {widths(network)[-1]} feature maps, and the limit is {_MAX_MAPS}",
            "Lower network.width, network.growth or network.depth.",
        )
    pooled, seen = math.prod(stride(network)), math.prod(field_of_view(network))
    if pooled > _MAX_POOLED or max(halo(network)) > _MAX_HALO or seen > _MAX_SEEN:
        raise InvalidNetwork(
            f"The network would pool {format_shape(stride(network))} voxels and see "
            f"{format_shape(field_of_view(network))}, which is past the limit",
            "Lower network.depth, network.stem, network.pooling or network.kernels.",
        )
    if len(settings.targets.long_offsets) > _MAX_LONG_OFFSETS:
        raise InvalidNetwork(f"targets.long_offsets has more than {_MAX_LONG_OFFSETS} entries, which is the limit")
    if not all(map(any, settings.offsets)) or len(set(settings.offsets)) < len(settings.offsets):
        raise InvalidNetwork("targets.long_offsets must differ from zero, each other and the nearest neighbours")
    if settings.data.percentiles[0] >= settings.data.percentiles[1]:
        raise InvalidNetwork('The first of data.percentiles must be below the second, as in "1, 99.8"')


def check_patch(settings: Settings) -> None:
    """Refuse a patch size that the network cannot take, and name one that it can."""
    patch, multiple = settings.training.patch, stride(settings.network)
    if len(patch) != settings.ndim:
        raise InputError(f"The network is {settings.ndim}D, so training.patch needs {settings.ndim} numbers.")
    least = smallest_patch(settings)
    possible = tuple(max(round_up(n, m), low) for n, m, low in zip(patch, multiple, least, strict=True))
    if patch != possible:
        raise InputError(
            f"A patch size of {format_shape(patch)} is impossible: it must be a multiple of the network's pooling "
            f"({format_shape(multiple)}) and at least {format_shape(least)}, to hold the longest offset. "
            f"Set training.patch to {format_shape(possible)}."
        )
    if (voxels := settings.training.batch * math.prod(patch)) > _MAX_BATCH_VOXELS:
        raise InputError(
            f"A batch would hold {voxels:,} voxels, and the limit is {_MAX_BATCH_VOXELS:,}. "
            "Lower training.patch or training.batch; training.accumulate adds up smaller batches."
        )


def check_descriptors(settings: Settings, voxel_size: Sequence[float]) -> None:
    """Refuse a window that would take all memory: each patch is padded by about two sigma on every side."""
    sigma = settings.targets.descriptor_sigma
    in_voxels = [sigma / size for size in voxel_size[-settings.ndim :]]
    padded = math.prod(n + 4 * voxels for n, voxels in zip(settings.training.patch, in_voxels, strict=True))
    is_possible = settings.training.batch * padded <= 2 * _MAX_BATCH_VOXELS and in_voxels[-1] > _MIN_SIGMA
    if settings.targets.descriptor_weight and not is_possible:
        raise InputError(
            f"With a voxel size of {format_shape(voxel_size)}, a targets.descriptor_sigma of {sigma:g} is "
            f"{format_shape(float(f'{n:.3g}') for n in in_voxels)} voxels, which cannot be used. "
            "Correct the voxel size, or set that to about a third of an object's width, in the image's unit."
        )


def least_step_bytes(settings: Settings) -> int:
    """A lower bound on the memory of a training step: float32 targets and feature maps, kept for the backward pass."""
    voxels = settings.training.batch * math.prod(settings.training.patch)
    values = _COPIES_OF_TARGETS * (len(settings.offsets) + 1) * voxels
    network = settings.network
    for width, pooling in zip(widths(network), (network.stem, *network.pooling), strict=True):
        voxels //= math.prod(pooling)
        values += _COPIES_OF_MAPS * width * voxels
    return 4 * values


def smallest_patch(settings: Settings) -> Shape:
    longest = [max(map(abs, along)) for along in zip(*settings.offsets, strict=True)]
    # A convolution needs neighbours at the deepest level too.
    return tuple(max(round_up(far + 1, m), 2 * m) for far, m in zip(longest, stride(settings.network), strict=True))
