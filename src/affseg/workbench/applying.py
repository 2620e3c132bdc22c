"""Applying a model to an image, and writing the result."""

import os
from collections.abc import Sequence
from pathlib import Path

from affseg.errors import InputError
from affseg.inference.predict import Predictor
from affseg.inference.whole import predict_image, predictor_for, segment_image
from affseg.network.devices import choose_device
from affseg.network.model import Model, load_model
from affseg.progress import Watcher
from affseg.settings.choices import Choices, checked, watershed_choices
from affseg.store.atomic import replacing, scratch_beside
from affseg.store.image import Image, Labels
from affseg.store.opening import as_image, as_labels
from affseg.store.project import Project, is_project
from affseg.store.pyramid import add_pyramid
from affseg.store.saving import is_tiff, save
from affseg.workbench.arguments import Target
from affseg.workbench.region import RegionPredictor


def ready_model(
    model: Model | str | os.PathLike[str], targets: Sequence[Target], choices: Choices, device: str | None
) -> Model:
    """A model, or the one at a path, with the user's watershed settings and on their device.

    An image that it cannot read is refused now, and not after hours of work on the others.
    """
    if isinstance(model, Model):
        ready = model.adjusted(choices, choose_device(device) if device else None)
    elif not isinstance(model, str | os.PathLike):
        raise InputError(f"Expected a model, or the path of one, not {type(model).__name__}.")
    else:
        path = Path(model).expanduser()
        remembered = watershed_choices(checked(Project(path).manifest.choices)) if is_project(path) else {}
        ready = load_model(path, choose_device(device)).adjusted(remembered | choices)
    for target in targets:
        ready.fitted_to(target.image)
    return ready


def predict_to(model: Model, target: Target, watcher: Watcher) -> Image:
    """The network's outputs, written to the target's `out` and opened from there; or in memory if it has none."""
    predictor, out = _predictor(model, target, watcher), target.out
    if out is None:
        return predict_image(predictor, None, watcher)
    if is_tiff(out):
        with scratch_beside(out) as scratch:
            save(predict_image(predictor, scratch, watcher), out, watcher)
    else:
        with replacing(out) as scratch:
            predict_image(predictor, scratch, watcher)
            add_pyramid(scratch, watcher)
    return as_image(out)


def segment_to(model: Model, target: Target, watcher: Watcher) -> tuple[Labels, int]:
    """The objects, kept as `predict_to` keeps its outputs; and their number."""
    predictor, out = _predictor(model, target, watcher), target.out
    if out is None:
        segmentation = segment_image(predictor, None, watcher)
        return segmentation.objects, segmentation.count
    with scratch_beside(out) as scratch:
        segmentation = segment_image(predictor, scratch, watcher)
        save(segmentation.objects, out, watcher)
    return as_labels(out), segmentation.count


def _predictor(model: Model, target: Target, watcher: Watcher) -> Predictor:
    whole = predictor_for(model, target.image, watcher)
    is_all = target.box == target.image.box and target.mask is None
    return whole if is_all else RegionPredictor(whole, target.box, target.mask)
