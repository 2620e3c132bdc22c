"""Segmenting for the window: the view, a whole image into the project, and the classes of voxels. Loads torch."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from affseg.blockwise.ledger import locked_job
from affseg.errors import InputError
from affseg.inference import whole_image
from affseg.inference.own_model import AnyModel, as_affinity_model, predictor_for
from affseg.inference.region import Region
from affseg.inference.result import MODEL, Segmentation, is_segmentation, open_segmentation
from affseg.inference.view import segment_box
from affseg.network.devices import release_gpu_memory
from affseg.pipelines.datatypes import View, VoxelClasses
from affseg.pipelines.image_names import name_of
from affseg.pipelines.inputs import RunOptions
from affseg.pipelines.result_store import prune, results_folder_of
from affseg.pipelines.segment import runner_for
from affseg.progress import Monitor
from affseg.store import recent, unfinished
from affseg.store.image import Image
from affseg.store.keys import key_of
from affseg.store.project import Project

#: Unless the user chooses, the network's outputs are stored for up to this many voxels.
_MAX_OUTPUT_VOXELS = 2**27
_MAX_CLASS_VOXELS = 2**29
_CLASS_BLOCK = (16, 512, 512)


def segment_view(model: AnyModel, view: View, monitor: Monitor) -> Segmentation:
    """Segment the view in memory. In a volume the neighbouring planes are included, since they separate objects."""
    bounded = view.bounded(2048 if len(view.box.shape) == 2 else 640, planes=32)
    if bounded != view:
        monitor.notice("The view is large, so its middle was segmented. 'This picture' does all of it.")
    box = bounded.box.grow([4 if length == 1 else 0 for length in bounded.box.shape]) & view.image.box
    return segment_box(predictor_for(model, view.image, monitor), box, view.sample)


def segment_in_project(
    model: AnyModel, image: Image, project: Project, options: RunOptions, monitor: Monitor, in_use: Path | None = None
) -> Segmentation:
    """Segment `image` into the project's results, and prune old ones, except for the one that is `in_use`."""
    own = as_affinity_model(model).own_model
    roi = options.roi(image)
    keep_outputs = options.keep_outputs
    if keep_outputs is None:
        keep_outputs = image.samples * roi.box.size <= _MAX_OUTPUT_VOXELS
    # Another program's model is not stored with its result, so nothing could be predicted again.
    keep_outputs |= own is None
    results = results_folder_of(project, image)
    project.update()
    if image.source.path and (name := name_of(project, image)):
        project.name_images({project.refer_to(image.source).key: name})
    recent.remember(project.folder)
    try:
        return segment_into(model, image, results, monitor, replace(options, keep_outputs=keep_outputs))
    finally:
        prune(results, in_use)
        if own:
            release_gpu_memory(own.device)


def segment_into(model: AnyModel, image: Image, results: Path, monitor: Monitor, options: RunOptions) -> Segmentation:
    """A segmentation with its fragments, graph and model, in a folder of `results` that is named for the job.

    The same call resumes one that is unfinished, and opens one that is finished. `options.out` is not used.
    """
    roi, keep_outputs = options.roi(image), bool(options.keep_outputs)
    region = Region(model, image, roi.box, roi.mask, monitor=monitor)
    key = key_of(region.key, keep_outputs)
    folder = results / _folder_name(key)
    if is_segmentation(folder):
        return replace(open_segmentation(folder, image), get_predictor=lambda: region.whole)
    region.report_differences(monitor)
    with (
        runner_for(options.scheduler, len(region.blocks)) as runner,
        locked_job(folder, key, "This segmentation", overwrite=True),
    ):
        if region.model.own_model:
            region.model.own_model.save(folder / MODEL)
        segmentation = whole_image.segment_image(region, folder, runner, monitor, keep_outputs=keep_outputs, live=True)
        unfinished.unmark(folder)
    return segmentation


def is_result_of(model: AnyModel, result: Segmentation) -> bool:
    """Whether a stored, unmasked result has the name that `segment_into` gives to the one of `model`."""
    key = Region(model, result.image, result.box).key
    names = {_folder_name(key_of(key, keep_outputs)) for keep_outputs in (True, False)}
    return result.folder is not None and result.folder.name in names


def _folder_name(key: str) -> str:
    return f"segmentation-{key[:12]}"


def predict_classes(
    model: AnyModel | None, target: View | Image, project_classes: Mapping[int, str], monitor: Monitor
) -> VoxelClasses | None:
    """The class of each voxel. For a view it is None while the model knows no classes; for an image that is an error.

    A class has the number, and so the colour, of the one of that name in `project_classes`.
    """
    own = as_affinity_model(model).own_model if model else None
    if not (own and own.info.classes):
        if isinstance(target, View):
            return None
        raise InputError("The model knows no classes yet. Mark at least two, and press Train.")
    if isinstance(target, View):
        image, samples = target.image, range(target.sample, target.sample + 1)
        box = target.bounded(640 if own.settings.ndim == 2 else 256, planes=8).box
    elif target.samples * target.box.size > _MAX_CLASS_VOXELS:
        raise InputError("This image's classes would not fit in memory. 'affseg predict' writes them to a file.")
    else:
        image, samples, box = target, range(target.samples), target.box
    known = {name: number for number, name in project_classes.items()}
    unused = (number for number in range(1, 512) if number not in project_classes)
    names = {known.get(name) or next(unused): name for name in own.info.classes}
    predictor = predictor_for(own, image, monitor.quiet())
    numbers = np.zeros((len(samples), *box.shape), np.uint8)
    parts = [(sample, part) for sample in samples for part in box.split(_CLASS_BLOCK[-len(box.shape) :])]
    for done, (sample, part) in enumerate(parts, 1):
        prediction = predictor.predict(part, sample, outputs=["classes"])
        likeliest = np.array(list(names))[prediction["classes"].argmax(0)]
        numbers[sample - samples.start][part.within(box)] = likeliest * prediction.valid
        monitor.progress("Predicting classes", done, len(parts))
    return VoxelClasses(image, samples.start, box, numbers, names)
