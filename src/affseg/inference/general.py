"""The general model that ships with the package, and fitting it to an image's channels, axes and size of objects."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from affseg.errors import InputError
from affseg.geometry import Box, with_z
from affseg.inference.domain_shift import appearance_boxes, evenly_spaced
from affseg.inference.normalise import NormalisedImage
from affseg.inference.own_model import MAX_RATIO, OwnModel, normalised_for
from affseg.inference.predictor import InputCache, LoadedModel, Prediction, Predictor
from affseg.inference.segment import fragments_of, graph_of, object_lut
from affseg.network import unet
from affseg.network.device_lock import exclusive
from affseg.network.devices import CPU, memory_format
from affseg.network.model import Model, ModelInfo, load_model
from affseg.network.outputs import WATERSHED_INPUTS
from affseg.ops.resampling import resampled
from affseg.progress import NO_MONITOR, Monitor
from affseg.settings import layout
from affseg.settings.choices import Choices, apply
from affseg.settings.defaults import MIN_PLANES_FOR_SHAPE, DataFacts, default_threshold
from affseg.settings.schema import Settings
from affseg.store.image import Image
from affseg.store.keys import key_of

GENERAL_PATH = Path(__file__).with_name("general.safetensors")

#: In pixels. An image with smaller or larger objects is resampled until they lie in this range.
_BEST_DIAMETERS = (26, 34)
_MIN_DIAMETER, _MAX_DIAMETER = math.ceil(_BEST_DIAMETERS[0] / MAX_RATIO), _BEST_DIAMETERS[1] * MAX_RATIO
#: The smallest object, as a share of the typical one.
_MIN_SIZE_SHARE = 0.1
#: Above this share of foreground an image is tissue. It has no debris to drop, and its sections are linked by overlap.
_TISSUE_COVER, _TISSUE_CERTAINTY = 0.9, 0.6

#: The size of objects is looked for with the image shrunk by each of these factors.
_SHRINK_FACTORS = (0.5, 1, 2, 4, 8)
#: The planes that are looked at, and the pixels that the network sees of each sample at one factor.
_MAX_PROBES, _PROBE_PIXELS = 3, 320**2
#: A trial counts for less the further its objects are from this diameter, by octaves squared, and the fewer they are.
_CLEAREST_DIAMETER, _SIZE_PENALTY, _FEW_PENALTY = 26, 0.1, 0.3


def load_general(copy: Path | None = None) -> Model:
    """The general model with its own three channels: a project's `copy` if that exists, or else the shipped one."""
    path = copy if copy and copy.exists() else GENERAL_PATH
    try:
        return load_model(path, CPU)
    except InputError as error:
        fault = "damaged" if path.exists() else "missing"
        remedy = "Install napari-affseg again" if path == GENERAL_PATH else "Delete this copy, to use the installed one"
        raise InputError(
            f"The general model {path} is {fault}. {remedy}. Training from scratch (--from none) does not need it."
        ) from error


def with_channels(general: Model, channels: int) -> Model:
    """The general model for images with any number of `channels`, which its first layer mixes into its own three.

    Two channels are followed by their mean. One, or the mean of more than three, is a grey picture.
    """
    if channels == general.info.channels:
        return general
    mixing = torch.full((general.info.channels, channels), 1 / channels)
    if channels == 2:
        mixing[:2] = torch.eye(2)
    with exclusive(general.device):
        weights = {name: tensor.cpu() for name, tensor in general.network.state_dict().items()}
    kernels = unet.standardised(weights["stem.weight"], weights["stem.gain"], centred=False)
    weights["stem.weight"], weights["stem.gain"] = unet.unstandardised(
        torch.einsum("oiyx,ic->ocyx", kernels, mixing), like=weights["stem.weight"]
    )
    contrast = general.info.contrast and general.info.contrast[:1] * channels
    info = general.info.model_copy(update={"channels": channels, "contrast": contrast})
    return Model(info, weights, general.device, general.chosen)


class GeneralModel(LoadedModel):
    """The general model for any image. `diameter` is that of the objects in pixels, or None to find it in each image.

    `device` is that of a cluster's workers.
    """

    skips_blank_blocks = True

    def __init__(self, model: Model, device: str | None = None, diameter: float | None = None) -> None:
        self._shipped, self._device, self.diameter = OwnModel(model, device), device, diameter
        self.settings = model.settings
        #: By file and sample, since each image of a batch is opened twice.
        self._found: dict[tuple[str, int | None], _Objects | None] = {}
        if diameter and not _MIN_DIAMETER <= diameter <= _MAX_DIAMETER:
            raise InputError(
                f"The general model takes diameters of {_MIN_DIAMETER} to {_MAX_DIAMETER} pixels, not {diameter:g}. "
                "Give the diameter in pixels, or resize the image."
            )

    @property
    def identity(self) -> str:
        return key_of(self._shipped.identity, self.diameter)

    @property
    def is_accelerated(self) -> bool:
        return self._shipped.is_accelerated

    def adjusted(self, choices: Choices, device: torch.device | None = None) -> GeneralModel:
        return GeneralModel(self._shipped.model.adjusted(choices, device), self._device, self.diameter)

    def get_predictor(self, image: Image, monitor: Monitor, cache: InputCache | None = None) -> Predictor:
        return self.for_image(image, None, monitor).get_predictor(image, monitor, cache)

    def for_image(self, image: Image, sample: int | None, monitor: Monitor = NO_MONITOR) -> OwnModel:
        """An ordinary model for `image`, whose `info.image_diameter` is the size of objects, found or given.

        The size is found in one `sample`, or in a few of them all, and then holds for the whole image.
        """
        model = with_channels(self._shipped.model, image.channels)
        is_volume = len(image.shape) == 3
        settings = apply(model.settings, {"data.by_plane": is_volume})
        info = ModelInfo.of(settings, image).model_copy(
            update={"step": model.info.step, "contrast": model.info.contrast, "diameter": model.info.diameter}
        )
        model = Model(info, model.network.state_dict(), model.device, model.chosen)
        found = self._objects_in(model, image, sample, monitor)
        diameter = self.diameter or (found.diameter if found else _CLEAREST_DIAMETER)
        seen = float(np.clip(diameter, *_BEST_DIAMETERS))
        settings = _fitted_settings(model, image, seen, diameter, is_tissue=bool(found and found.cover > _TISSUE_COVER))
        info = info.model_copy(update={"settings": settings, "diameter": seen, "image_diameter": diameter})
        return OwnModel(Model(info, model.network.state_dict(), model.device, model.chosen), self._device)

    def _objects_in(self, model: Model, image: Image, sample: int | None, monitor: Monitor) -> _Objects | None:
        key = (image.source.model_dump_json(), sample)
        if image.source.path and key in self._found:
            return self._found[key]
        samples = evenly_spaced(range(image.samples), _MAX_PROBES) if sample is None else [sample]
        factors = (self.diameter / _CLEAREST_DIAMETER,) if self.diameter else _SHRINK_FACTORS
        found = self._found[key] = _find_objects(model, normalised_for(model, image), samples, factors, monitor)
        if self.diameter:
            return found
        if found:
            monitor.notice(
                f"Objects in {image.name} seem about {found.diameter:g} pixels across. "
                "If that is wrong, give their diameter (--diameter)."
            )
        else:
            monitor.notice(f"The size of objects in {image.name} was not found. If it has any, give it (--diameter).")
        return found


def foreground_cover(general: Model, image: Image, sample: int, diameter: float) -> float:
    """The share of the middle of a picture that the general model takes for objects of about `diameter` pixels."""
    model = with_channels(general, image.channels)
    raw = NormalisedImage(image, model.settings.data.percentiles, model.info.contrast)
    shrink = float(np.clip(diameter / _CLEAREST_DIAMETER, min(_SHRINK_FACTORS), max(_SHRINK_FACTORS)))
    found = _find_objects(model, raw, [sample], [shrink], NO_MONITOR)
    return found.cover if found else 0.0


@dataclass(frozen=True)
class _Objects:
    """What the network finds in an image at one scale."""

    diameter: float  #: the median, in the image's pixels
    cover: float  #: the share of the pixels that lie in objects
    score: float  #: how likely this is the right scale


def _find_objects(
    model: Model, raw: NormalisedImage, samples: Sequence[int], factors: Sequence[float], monitor: Monitor
) -> _Objects | None:
    """Segment a few planes shrunk by each of the `factors`, and believe the scale at which the network is surest."""
    boxes = [(n, box) for n in samples for box in appearance_boxes(raw.image, n, raw.scaling_boxes(n))]
    probes = evenly_spaced(boxes, _MAX_PROBES)
    side = round(math.sqrt(_PROBE_PIXELS * len(samples) / len(probes)))
    trials = []
    for shrink in factors:
        monitor.check()
        predictions = [_predict_around(model, raw, sample, box, shrink, side) for sample, box in probes]
        diameters, sureness = np.concatenate([_measure(each, model.settings) for each in predictions], axis=1)
        if not len(diameters):
            continue
        # Weighted, so that specks and cut objects count for less.
        median = float(np.quantile(diameters, 0.5, weights=diameters, method="inverted_cdf"))
        score = np.average(sureness, weights=diameters) - _FEW_PENALTY / math.sqrt(len(diameters))
        score -= _SIZE_PENALTY * math.log2(median / _CLEAREST_DIAMETER) ** 2
        cover = np.mean([np.mean(each.foreground > 0.5) for each in predictions])
        # Whole pixels, so that rounding on another computer seldom changes the result.
        diameter = min(max(round(median * shrink), _MIN_DIAMETER), _MAX_DIAMETER)
        trials.append(_Objects(diameter, float(cover), float(score)))
    return max(trials, key=lambda trial: trial.score, default=None)


def _predict_around(model: Model, raw: NormalisedImage, sample: int, box: Box, shrink: float, side: int) -> Prediction:
    """The 2D prediction of at most `side` pixels squared, around the middle of a `box` of the plane that is shrunk."""
    ndim = len(box.shape)
    ratios = with_z((shrink, shrink), ndim, 1)
    whole = Box.of_shape([math.ceil(n / ratio) for n, ratio in zip(raw.image.shape, ratios, strict=True)])
    box = Box.around(np.divide(box.centre, ratios), with_z((side, side), ndim, 1)).moved_into(whole) & whole
    plane = Box.of_shape(box.shape[-2:])
    padded = Box.at(box.start, with_z(plane.snap(layout.stride(model.settings.network)).shape, ndim, 1))
    data = resampled(lambda part: raw.read(part, sample)[0], raw.image.shape, padded, ratios)
    with exclusive(model.device), torch.inference_mode():
        batch = torch.from_numpy(data.reshape(1, -1, *padded.shape[-2:])).to(model.device)
        batch = batch.contiguous(memory_format=memory_format(model.device, 2))
        predicted = model.network(batch, WATERSHED_INPUTS).activate_()
        values = torch.cat([predicted[name][0, :, *plane.slices] for name in WATERSHED_INPUTS]).cpu().numpy()
    outputs = model.network.outputs.select(WATERSHED_INPUTS)
    return Prediction(plane, model.settings.offsets, outputs, np.ascontiguousarray(values), np.ones(plane.shape, bool))


def _measure(prediction: Prediction, settings: Settings) -> np.ndarray:
    """(2, objects): the diameter of each object, and how far its affinities are from one half, from 0 to 1."""
    fragments = fragments_of(prediction, settings)
    objects = object_lut(graph_of(fragments, prediction), settings)[fragments].ravel()
    areas = np.bincount(objects)[1:]
    sureness = np.bincount(objects, np.abs(2 * prediction.affinities - 1).mean(0).ravel())[1:] / areas
    return np.array([2 * np.sqrt(areas / np.pi), sureness])


def _fitted_settings(model: Model, image: Image, seen: float, diameter: float, *, is_tissue: bool) -> Settings:
    """Watershed settings for objects that are `diameter` pixels across in `image`, and `seen` for the network."""
    facts = DataFacts(
        shape=image.shape,
        voxel_size=image.voxel_size,
        calibrated=bool(image.unit) or len(set(image.voxel_size)) > 1,
        object_size=(diameter,) * len(image.shape),
        small_object=1,
        objects=1,
        objects_fill=is_tissue,
        single_planes=len(image.shape) == 3,
        median_object=math.pi * seen**2 / 4,
    )
    is_thick = facts.single_planes and (is_tissue or facts.planes_per_object < MIN_PLANES_FOR_SHAPE)
    derived: Choices = {"segment.min_size": round(_MIN_SIZE_SHARE * facts.typical.size), "data.thick_planes": is_thick}
    # The model's own threshold is low, for long and lobed cells, and would join objects along z.
    if facts.single_planes:
        derived["segment.threshold"] = default_threshold(is_tissue)
    if is_tissue:
        derived["segment.certainty"] = _TISSUE_CERTAINTY
    settings = apply(model.settings, {key: value for key, value in derived.items() if key not in model.chosen})
    return settings.model_copy(update={"typical": facts.typical})
