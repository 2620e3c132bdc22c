"""Setting a model's outputs beside the labels: the places of highest loss, and targets in any view. Loads torch."""

from collections.abc import Sequence

import numpy as np
import torch

from affseg.annotation.pair import Pair
from affseg.annotation.survey import Survey
from affseg.annotation.voxel_classes import ClassLabels
from affseg.errors import InputError
from affseg.geometry import Box, Shape
from affseg.inference.normalise import NormalisedImage
from affseg.inference.own_model import normalised_for
from affseg.inference.predictor import LoadedModel
from affseg.network.device_lock import exclusive
from affseg.network.devices import CPU
from affseg.network.outputs import Output
from affseg.pipelines.datatypes import HighLoss, HighLosses, View
from affseg.progress import Monitor
from affseg.settings.choices import apply
from affseg.settings.schema import Settings
from affseg.store.snapshots import Place
from affseg.training.places import find_loss_peaks, place_shape
from affseg.training.snapshot import LabelledImage, class_targets, snapshot_of_place, target_reach

_PEAKS = 8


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
    view: View, pair: Pair, classes: ClassLabels, settings: Settings, output: Output, offsets: Sequence[Shape]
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
    settings = apply(
        settings,
        {
            "targets.long_offsets": [offset[-ndim:] for offset in offsets[ndim:]],
            "targets.descriptor_weight": float(output.name == "descriptors"),
            # Pooled outputs are then made for every voxel.
            "network.stem": (1,) * ndim,
        },
    )
    reach = np.array(target_reach(settings, len(view.box.shape)))
    if output.name == "descriptors":
        sigma = settings.targets.descriptor_sigma / np.array(pair.raw.voxel_size[-ndim:])
        reach[-ndim:] = np.ceil(3 * sigma)
    wider = view.box.grow(reach.tolist())
    targets = image.targets(pair.read_codes(wider, view.sample), settings, CPU)
    if output.name not in targets.values.names:
        return np.full((len(output.channel_names), *view.box.shape), np.nan, np.float32)
    values = targets.values[output.name].masked_fill(targets.weights[output.name] == 0, torch.nan)
    return values.transpose(0, 1).reshape(-1, *wider.shape)[:, *view.box.within(wider)].numpy()
