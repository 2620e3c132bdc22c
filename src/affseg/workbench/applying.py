"""Applying a model to an image, and writing the result."""

import os
from pathlib import Path

from affseg.inference.whole import predict_image, predictor_for, segment_image
from affseg.network.devices import choose_device
from affseg.network.model import Model, load_model
from affseg.progress import Watcher
from affseg.settings.choices import Choices, checked, watershed_choices
from affseg.store import tiff
from affseg.store.atomic import replacing, scratch_beside
from affseg.store.image import Image, Labels
from affseg.store.opening import as_image, as_labels
from affseg.store.project import Project, is_project
from affseg.store.saving import check_output, save


def ready_model(model: Model | str | os.PathLike[str], choices: Choices, device: str | None) -> Model:
    """A model, or the one at a path, with the user's watershed settings and on their device."""
    if isinstance(model, Model):
        return model.adjusted(choices, choose_device(device) if device else None)
    path = Path(model).expanduser()
    if is_project(path):
        choices = watershed_choices(checked(Project(path).manifest.choices)) | choices
    return load_model(path, choose_device(device)).adjusted(choices)


def predict_to(model: Model, image: Image, out: Path | None, watcher: Watcher, *, overwrite: bool) -> Image:
    """The network's outputs, written to `out` and opened from there; or in memory if there is no `out`."""
    predictor = predictor_for(model, image, watcher)
    if out is None:
        return predict_image(predictor, None, watcher)
    check_output(out, [image], overwrite=overwrite)
    if tiff.is_tiff(out):
        with scratch_beside(out) as scratch:
            save(predict_image(predictor, scratch, watcher), out, watcher)
    else:
        with replacing(out) as scratch:
            predict_image(predictor, scratch, watcher)
    return as_image(out)


def segment_to(
    model: Model, image: Image, out: Path | None, watcher: Watcher, *, overwrite: bool
) -> tuple[Labels, int]:
    """The objects, written to `out` and opened from there, or in memory if there is no `out`; and their number."""
    predictor = predictor_for(model, image, watcher)
    if out is None:
        segmentation = segment_image(predictor, None, watcher)
        return segmentation.objects, segmentation.count
    check_output(out, [image], overwrite=overwrite)
    with scratch_beside(out) as scratch:
        segmentation = segment_image(predictor, scratch, watcher)
        save(segmentation.objects, out, watcher)
    return as_labels(out), segmentation.count
