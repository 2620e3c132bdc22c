"""What a package shows of its model: a worked example, a cover and a model card. None holds the user's data."""

import io

import numpy as np
import PIL.Image
import torch

from affseg import simulation
from affseg.geometry import UNIT_SYMBOLS, format_shape, round_up
from affseg.network.exchange.portable import Interface, Probabilities
from affseg.network.model import DotInfo, Model, ModelInfo
from affseg.settings import layout
from affseg.settings.choices import format_value
from affseg.text import counted

_MIN_SIDE = 128
_COVER_SIDE = 256
#: Outputs are rounded to this, far below any test's tolerance, so that they compress to half.
_GRAIN = 2.0**-16


def worked_example(model: Model) -> tuple[np.ndarray, np.ndarray]:
    """Simulated raw, and the model's output for it: each float32 (1, channels, *space)."""
    interface, settings = Interface.of(model.info), model.settings
    *planes, rows, columns = interface.smallest
    sides = [max(n, round_up(_MIN_SIDE, step)) for n, step in zip((rows, columns), interface.step[-2:], strict=True)]
    if not model.info.can_segment:
        return _run(model, simulation.spots((*planes, *sides)).raw)
    if settings.data.objects_fill:
        specimen = simulation.epithelium(tuple(sides))
        picture, labels = specimen.raw, specimen.labels
    else:
        specimen = simulation.nuclei((5, *sides))
        picture, labels = specimen.raw[2], specimen.labels[2]
    if planes:
        picture, labels = (np.stack([np.roll(plane, z, 0) for z in range(planes[0])]) for plane in (picture, labels))
    joined = (labels == np.roll(labels, 1, -1)) & (labels > 0)
    # Membranes are bright in fluorescence and dark in electron microscopy. The model shows which it knows.
    examples = [_run(model, raw) for raw in (picture, picture.max() - picture)]
    return max(examples, key=lambda example: np.vdot(example[1][0, settings.ndim - 1], joined - joined.mean()))


def _run(model: Model, picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    raw = np.repeat(picture[None, None], model.info.channels, 1).astype(np.float32)
    low, high = np.percentile(picture, model.settings.data.percentiles)
    scaled = np.clip((raw - low) / ((high - low) or 1), *layout.RAW_LIMITS).astype(np.float32)
    with torch.inference_mode():
        output = Probabilities(model.network, model.info)(torch.from_numpy(scaled).to(model.device))
    return raw, (output.cpu().contiguous().numpy() / _GRAIN).round() * _GRAIN


def cover(raw: np.ndarray, output: np.ndarray, ndim: int) -> bytes:
    """A PNG of the example's middle plane, beside its first `ndim` affinities as colours, or its only output."""
    raw, output = (values[0] if values.ndim == 4 else values[0, :, values.shape[2] // 2] for values in (raw, output))
    grey = np.repeat((raw[:1] - raw[0].min()) / np.ptp(raw[0]), 3, 0)
    colours = [ndim - 1, ndim - 2, 0] if len(output) > 1 else [0, 0, 0]
    pair = np.concatenate([grey, output[colours]], axis=2)
    picture = PIL.Image.fromarray((255 * np.moveaxis(pair, 0, -1)).astype(np.uint8))
    file = io.BytesIO()
    picture.resize((2 * _COVER_SIDE, _COVER_SIDE)).save(file, "PNG")
    return file.getvalue()


def summary(info: ModelInfo) -> str:
    settings = info.settings
    kind = "volumes, plane by plane" if settings.data.by_plane else f"{settings.ndim}D images"
    if not info.can_segment:
        return f"A U-Net that predicts a density in {kind}, with a peak on each object to count."
    objects = "objects that fill the image" if settings.data.objects_fill else "objects on a background"
    return f"A U-Net that predicts affinities in {kind}, for the instance segmentation of {objects}."


def model_card(name: str, info: ModelInfo) -> str:
    interface, settings = Interface.of(info), info.settings
    axes = ", ".join(interface.axes)
    low, high = settings.data.percentiles
    is_calibrated = info.unit or set(info.voxel_size) != {1}
    voxel = f"{format_shape(info.voxel_size)} {UNIT_SYMBOLS.get(info.unit or '', '')}" if is_calibrated else "not known"
    picked = f" (channels {format_value(info.picked_channels)} of the training images)" if info.picked_channels else ""
    names = f" In training the channels were {', '.join(info.channel_names)}." if info.channel_names else ""
    diameter = f"\n- Diameter of the median object in training: {info.diameter:.0f} pixels." if info.diameter else ""
    channels = zip(interface.channel_names, interface.descriptions, strict=True)
    rows = "\n".join(f"| {number} | `{title}` | {meaning} |" for number, (title, meaning) in enumerate(channels))
    uses = [_on_segmenting(info, axes)] if info.can_segment else []
    uses += [_on_counting(info.dots)] if info.dots else []
    sections = "\n\n".join(uses)
    return f"""# {name}

{summary(info)}
It was trained with napari-affseg for {info.step:,} steps.

## Input

- {counted(info.channels, "channel")}{picked}, and the axes {axes}.{names}{diameter}
- Voxel size in training: {voxel.strip()}. Resample images whose voxels differ by more than a fifth.
- In each image and channel, the percentiles {low:g} and {high:g} become 0 and 1. Take them from the whole image, and
  not from each tile. napari-affseg departs from them for an empty field, a few objects, a bright speck, vignetting or
  fill around a mosaic, which this package's own preprocessing cannot do.
- Tiles start on multiples of {format_shape(interface.step)}. With a halo of {format_shape(interface.halo)} cut off,
  they fit together exactly.

## Output

| Channel | Name | Holds |
|---|---|---|
{rows}

{sections}

`affseg train PROJECT --from PACKAGE.zip` trains the network further.

# Validation

This package holds no training data and no scores. Expect the model to work only on images like those that it was
trained on, and compare its objects with some of your own labels first: `affseg evaluate OBJECTS.zarr LABELS`.
The test tensors and the cover are simulated. They show that the weights are run correctly, and not how good they are.
"""


def _on_segmenting(info: ModelInfo, axes: str) -> str:
    watershed = ", ".join(f"{key} {format_value(value)}" for key, value in info.settings.segment)
    return f"""## From affinities to objects

An affinity is near 1 where a voxel and its neighbour at the offset ({axes}) lie in one object. It is near 0 across a
boundary and in the background.
With napari-affseg, `affseg segment PACKAGE.zip IMAGE OBJECTS.zarr` uses these watershed settings:
{watershed}."""


def _on_counting(dots: DotInfo) -> str:
    return f"""## From the density to dots

Each object is a Gaussian bell of height 1, with a sigma of {format_shape(dots.sigma)} voxels. With napari-affseg,
`affseg count PACKAGE.zip IMAGE DOTS.csv` writes the peaks that reach {dots.threshold:g}."""
