"""Setting a model's outputs beside the labels: the places of highest loss, and targets in any view. Loads torch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from affseg.annotation.dots import DotLabels
from affseg.annotation.pair import Pair
from affseg.annotation.survey import Survey
from affseg.annotation.voxel_classes import ClassLabels
from affseg.errors import InputError
from affseg.geometry import Box, Shape, with_z
from affseg.inference.normalise import NormalisedImage
from affseg.inference.own_model import normalised_for
from affseg.inference.predictor import LoadedModel
from affseg.network.device_lock import exclusive
from affseg.network.devices import CPU
from affseg.network.outputs import Output, declare_outputs
from affseg.pipelines.datatypes import HighLoss, HighLosses, View
from affseg.progress import Monitor
from affseg.settings.choices import apply
from affseg.settings.schema import Settings
from affseg.store.snapshots import Place
from affseg.training.dot_training_set import DENSITY_CODE, DotSurvey
from affseg.training.places import find_loss_peaks, place_shape
from affseg.training.snapshot import LabelledImage, class_targets, snapshot_of_place, target_reach

_PEAKS = 8
#: By the network's axes. Shape descriptors take far more memory while they are made than afterwards.
_TARGET_TILE = {2: (512, 512), 3: (8, 192, 192)}


def find_high_losses(loaded: LoadedModel, pairs: Sequence[Pair], classes: ClassLabels, monitor: Monitor) -> HighLosses:
    """The places where the model disagrees most with the labels of `pairs`, each with a snapshot."""
    if not (model := loaded.own_model):
        raise InputError("Only a model that was trained with AffSeg has a loss. Train one first.")
    survey = Survey(pairs, monitor)
    facts, sparse = survey.facts(), any(pair.sparse for pair in pairs)
    images = [
        LabelledImage(pair, normalised_for(model, pair.raw), sparse, classes.marks_on(pair), classes.names)
        for pair in pairs
    ]
    peaks, searched = find_loss_peaks(model, images, survey, _PEAKS, monitor)
    shape = place_shape(model.settings, facts.diameter, len(facts.shape))
    found = []
    for peak in peaks:
        monitor.check()
        raw = pairs[peak.image].raw
        box = Box.around(peak.voxel, shape).moved_into(raw.box) & raw.box
        place = Place.of("view", peak.image, raw, peak.sample, box)
        with exclusive(model.device):
            found.append(HighLoss(peak.voxel, peak.loss, snapshot_of_place(model, images[peak.image], place)))
    return HighLosses(tuple(found), searched)


def target_in_view(
    view: View,
    pair: Pair,
    classes: ClassLabels,
    settings: Settings,
    output: Output,
    offsets: Sequence[Shape],
    monitor: Monitor,
) -> np.ndarray:
    """The target of an `output`, float32 (channels, *view.box.shape), which is NaN where the labels do not settle it.

    `offsets` are those of the prediction, along the image's axes. Resampling may have stretched the `settings`' own.
    """
    image = LabelledImage(
        pair, NormalisedImage(pair.raw, settings.data.percentiles), pair.sparse, classes.marks_on(pair), classes.names
    )
    if output.name == "classes":
        names = [name.partition(": ")[2] for name in output.channel_names]
        values, weights = class_targets(torch.from_numpy(image.classes(view.box, view.sample, names))[None], len(names))
        return values.float().masked_fill(~weights, torch.nan)[0].numpy()
    ndim = settings.ndim
    long_offsets = [offset[-ndim:] for offset in offsets[ndim:]]
    wanted = {"targets.long_offsets": long_offsets, "targets.descriptor_weight": float(output.name == "descriptors")}
    settings = apply(settings, wanted)
    target = np.full((len(output.channel_names), *view.box.shape), np.nan, np.float32)
    if output.name in declare_outputs(settings).names:
        for tile in view.box.split(with_z(_TARGET_TILE[ndim], len(view.box.shape), 1)):
            monitor.check()
            target[:, *tile.within(view.box)] = _target_in_tile(image, view.sample, tile, settings, output.name)
    return target


def density_target(view: View, pair: Pair, pairs: Sequence[Pair], dots: DotLabels) -> np.ndarray:
    """As `target_in_view`, for the density. The dots of all the training `pairs` decide the width of a bell."""
    pairs = list(dict.fromkeys([pair, *pairs]))
    codes = DotSurvey(dots, pairs).pairs[0].read_codes(view.box, view.sample)
    return np.where(codes < 0, np.nan, codes / DENSITY_CODE).astype(np.float32)[None]


def _target_in_tile(image: LabelledImage, sample: int, tile: Box, settings: Settings, name: str) -> np.ndarray:
    axes = len(tile.shape)
    reach = np.array(target_reach(settings, axes))
    if name == "descriptors":
        sigma = settings.targets.descriptor_sigma / np.array(image.pair.raw.voxel_size[-settings.ndim :])
        reach[-settings.ndim :] = np.ceil(3 * sigma)
    wider = tile.grow(reach.tolist()).snap(with_z(settings.network.stem, axes, 1))
    targets = image.targets(image.pair.read_codes(wider, sample), settings, CPU)
    values = targets.values[name].masked_fill(targets.weights[name] == 0, torch.nan)
    # A pooled output's target is spread over the voxels that it stands for.
    values = functional.interpolate(values, wider.shape[-settings.ndim :])
    return values[0].reshape(-1, *wider.shape)[:, *tile.within(wider)].numpy()
