"""The public Python functions, which mirror the commands. torch is imported only by those that need it."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from affseg.annotation.evaluation import Evaluation, compare
from affseg.blockwise.events import Written
from affseg.errors import InputError
from affseg.inference.affinity_format import AffinityHints
from affseg.inference.predictor import AffinityModel
from affseg.pipelines.datatypes import BatchResult, TrainingRequest
from affseg.pipelines.inputs import ExperimentInputs, Inputs, RunOptions, gather_inputs, gather_to_segment, image_spec
from affseg.pipelines.models import ModelWord, model_word, open_model, project_of
from affseg.pipelines.open_pairs import gather_data
from affseg.progress import Event, Monitor, Notice
from affseg.settings.choices import Choices, parse_choices, read_settings_file
from affseg.store.image import Image, ImageSpec, Labels
from affseg.store.opening import as_image, as_labels
from affseg.store.project import Project
from affseg.training.control import TrainingControl
from affseg.training.events import Budget

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd
    from numpy.typing import ArrayLike

    from affseg.network.model import Model

PathLike = str | os.PathLike[str]
SettingsLike = Mapping[str, Any] | PathLike | None
_Output = TypeVar("_Output", Image, Labels)


def open_image(
    path: Any,
    *,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    channels: Sequence[int] | None = None,
) -> Image:
    """Open an image lazily, as samples x channels x space.

    Parameters
    ----------
    path : path, URL, array or Image
        A file or folder, or a numpy, dask or zarr array. The other functions take the same wherever they take an image.
    axes : str, optional
        One letter for each axis, such as "czyx"; "s" or "t" for separate pictures. By default the file's, or a guess.
    voxel_size : sequence of float, optional
        Along (z,) y and x, in place of the file's.
    channels : sequence of int, optional
        The channels to use, counted from 0. By default all.

    Returns
    -------
    Image
        ``image.read(box, sample)`` gives an array (channels, [z,] y, x).

    Raises
    ------
    InputError
        If the data cannot be read, or the arguments do not fit it.
    """
    return _with_notes(as_image(path, image_spec(axes, voxel_size, channels)))


def open_labels(path: Any, *, axes: str | None = None, voxel_size: Sequence[float] | None = None) -> Labels:
    """Open labels lazily: an integer id for each object, and 0 for background.

    Parameters
    ----------
    path, axes, voxel_size
        As for `open_image`.

    Returns
    -------
    Labels
        ``labels.read(box, sample)`` gives an array ([z,] y, x).

    Raises
    ------
    InputError
        If the data cannot be read as labels.
    """
    return _with_notes(as_labels(path, image_spec(axes, voxel_size, None)))


def train(
    project: PathLike,
    raw: Any = None,
    labels: Any = None,
    *,
    dots: Any = None,
    mask: Any = None,
    sparse: bool = False,
    val_raw: Any = None,
    val_labels: Any = None,
    val_mask: Any = None,
    seconds: float | None = None,
    steps: int | None = None,
    start: PathLike | None = None,
    settings: SettingsLike = None,
    seed: int | None = None,
    device: str | None = None,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    channels: Sequence[int] | None = None,
) -> Model:
    """Train a network, or resume from the project's last checkpoint.

    Parameters
    ----------
    project : path
        The folder for the model, checkpoints and curves. It is created if need be.
    raw, labels : image, glob, or list of them, optional
        Images and their objects, each with an id of its own. By default the project's.
    dots : path, table or array, or list of them, optional
        For each raw image, a dot on every object to count: a CSV file with the columns (z,) y, x in voxels, and
        sample if needed; or an array (n, axes). Pictures without any dot are left out.
    mask : image, glob, or list of them, optional
        Only voxels inside it count. With `sparse`, it says where 0 in the labels is background.
    sparse : bool
        Whether only some of the objects are labelled.
    val_raw, val_labels, val_mask : optional
        Validation data, in the same forms. Without any, part of the labels is held back.
    seconds, steps : number, optional
        How much longer to train; give at most one. By default, until it stops improving.
    start : path, optional
        A project or model file whose weights a new network starts from, "general", or "none" for random weights. By
        default the project's pretraining if it has any, and otherwise the general model where that suits the data.
    settings : mapping or path, optional
        Such as ``{"training.batch": 8}``, or a TOML file.
    seed : int, optional
        On the CPU, the same seed, `steps` and thread count give the same weights.
    device : str, optional
        "cpu", "mps", "cuda" or "cuda:N". By default a working NVIDIA GPU, or else the CPU.
    axes, voxel_size, channels : optional
        How to read the raw images, as for `open_image`.

    Returns
    -------
    Model
        The best model, which is also saved in the project.

    Raises
    ------
    InputError
        If the data or a setting cannot be used, or another process is training the project.
    """
    budget = Budget(seconds, steps)
    opened = Project(_path(project, "project"))
    choices = parse_choices(opened.manifest.choices) | _choices(settings)
    if seed is not None:
        choices |= parse_choices({"training.seed": seed})
    data = gather_data(
        opened,
        (_listed(raw), _listed(labels), _listed(mask)),
        (_listed(val_raw), _listed(val_labels), _listed(val_mask)),
        image_spec(axes, voxel_size, channels),
        _LOGGING,
        sparse=sparse,
        dots=_listed_tables(dots),
    )
    request = TrainingRequest(data, choices, budget, device, check_labels=True, start=_optional_path(start, "start"))
    from affseg.pipelines.train import train as train_project

    return train_project(opened, request, TrainingControl(), _LOGGING)


def predict(
    model: Model | PathLike | None,
    image: Any,
    out: PathLike | None = None,
    *,
    box: Sequence[slice] | None = None,
    mask: Any = None,
    diameter: float | None = None,
    dtype: Literal["uint8", "float32"] | None = None,
    overwrite: bool = False,
    settings: SettingsLike = None,
    device: str | None = None,
    scheduler: str | None = None,
    trust: bool = False,
    offsets: Sequence[Sequence[int] | str] | None = None,
    polarity: Literal["inside", "boundary"] | None = None,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    channels: Sequence[int] | None = None,
) -> Image | list[Image]:
    """Predict the network's outputs, block by block.

    Parameters
    ----------
    model, image, out, box, mask, diameter
        As for `segment`.
    dtype : {"uint8", "float32"}, optional
        uint8 holds 0-255 and is the default in a file. float32 holds 0-1 and is the default in memory.
    overwrite, settings, device, scheduler, trust, offsets, polarity, axes, voxel_size, channels
        As for `segment`.

    Returns
    -------
    Image or list of Image
        Each sample is (channels, [z,] y, x): an affinity for each offset, the foreground, the shape descriptors and any
        classes. A glob or a plate gives a list.

    Raises
    ------
    InputError
        As for `segment`.
    """
    options = RunOptions(_optional_path(out, "out"), box, mask, False, scheduler, overwrite)
    spec, hints = image_spec(axes, voxel_size, channels), AffinityHints.parse(offsets, polarity)
    opened, inputs = _model_and_inputs(model, image, spec, options, settings, device, diameter, hints, trust)
    from affseg.pipelines.segment import predict_images

    return _open_outputs(predict_images(opened, inputs, _LOGGING, dtype=dtype), inputs, as_image)


def segment(
    model: Model | PathLike | None,
    image: Any,
    out: PathLike | None = None,
    *,
    box: Sequence[slice] | None = None,
    mask: Any = None,
    diameter: float | None = None,
    keep_affinities: bool = False,
    overwrite: bool = False,
    settings: SettingsLike = None,
    device: str | None = None,
    scheduler: str | None = None,
    trust: bool = False,
    offsets: Sequence[Sequence[int] | str] | None = None,
    polarity: Literal["inside", "boundary"] | None = None,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    channels: Sequence[int] | None = None,
) -> Labels | list[Labels]:
    """Segment images of any size, block by block. The same call resumes an `out` that is unfinished.

    Parameters
    ----------
    model : Model, path or None
        "general", a project, a model file or a bioimage.io package. None means that `image` holds affinities or maps.
        "threshold" is Otsu's threshold and a watershed, for bright objects. A path that exists wins over a word.
    image : image, glob or plate
        In any form that `open_image` takes. With an `out`, a glob such as "experiment/**/*.tif" is an experiment: its
        subfolders are kept and name the conditions, the files of a field are grouped, and tables are written too.
    out : path, optional
        OME-Zarr, or TIFF by its suffix; for many images a folder, or like "out/*.tif". By default, memory.
    box : sequence of slice, optional
        The voxels to segment, along (z,) y and x. The result has the shape of the box.
    mask : image or glob, optional
        The result is 0 wherever this is 0.
    diameter : float, optional
        Of a typical object, in pixels. The network sees the image resampled to the size of objects that it learned on.
        Without it, "general" and "threshold" find the size in each image.
    keep_affinities : bool
        Also write what `predict` would, beside `out`.
    overwrite : bool
        Replace `out` if it is an earlier output.
    settings : mapping or path, optional
        Watershed settings, such as ``{"segment.threshold": 0.6}``, or a TOML file.
    device : str, optional
        As for `train`.
    scheduler : str, optional
        The address of a dask cluster to do the work.
    trust : bool
        Let a bioimage.io package run the code that it holds.
    offsets : sequence, optional
        For another program's outputs: each channel's offset in voxels, or the word "foreground". For maps, a word for
        each channel: "boundary", "foreground" or "background".
    polarity : {"inside", "boundary"}, optional
        Where another program's affinities, or its single map, are high. By default, as their values show.
    axes, voxel_size, channels : optional
        How to read `image`, as for `open_image`.

    Returns
    -------
    Labels or list of Labels
        Each sample is ([z,] y, x), with objects numbered from 1 across all samples. A glob or a plate gives a list.

    Raises
    ------
    InputError
        If the model, the image or `out` cannot be used. The bad images of a batch raise it once the rest are done.
    """
    options = RunOptions(_optional_path(out, "out"), box, mask, keep_affinities, scheduler, overwrite)
    spec, hints = image_spec(axes, voxel_size, channels), AffinityHints.parse(offsets, polarity)
    opened, inputs = _model_and_inputs(
        model, image, spec, options, settings, device, diameter, hints, trust, gather_to_segment
    )
    from affseg.pipelines.segment import segment_images
    from affseg.pipelines.segment_folder import segment_experiment

    if isinstance(inputs, ExperimentInputs):
        return _open_outputs(segment_experiment(opened, inputs, _LOGGING, project_of(model)), inputs, as_labels)
    return _open_outputs(segment_images(opened, inputs, _LOGGING), inputs, as_labels)


def outline(image: Any, points: ArrayLike | None = None, boxes: ArrayLike | None = None, sample: int = 0) -> np.ndarray:
    """Outline one object for each click and each box, with no training.

    SAM helps if its weights are on this computer. Nothing is downloaded, and a notice says whether it was used.

    Parameters
    ----------
    image : image
        In any form that `open_image` takes.
    points : array (n, 2) or (n, 3), optional
        A voxel inside each object, as (z,) y, x.
    boxes : array (n, 4), (n, 5) or (n, 6), optional
        A box around each object, as y0, x0, y1, x1, which ends before y1 and x1. In a volume it lies in one plane, as
        z, y0, x0, y1, x1, or also limits the planes, as z0, y0, x0, z1, y1, x1.
    sample : int
        The picture, if the image holds several.

    Returns
    -------
    numpy.ndarray
        uint32 labels ([z,] y, x). Prompt n, counting the points first, gives the id n + 1.

    Raises
    ------
    InputError
        If the image cannot be read, or a prompt does not lie in it.
    """
    from affseg.pipelines.outline import outline_prompts
    from affseg.pipelines.prompts import prompts_of_arrays

    opened = open_image(image)
    rows = prompts_of_arrays(opened, points, boxes, sample)
    return outline_prompts(opened, rows, None, _LOGGING).read(sample=sample)


def count(
    model: Model | PathLike,
    image: Any,
    out: PathLike | None = None,
    *,
    diameter: float | None = None,
    overwrite: bool = False,
    device: str | None = None,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    channels: Sequence[int] | None = None,
) -> pd.DataFrame:
    """Find a dot for each object in images of any size, block by block.

    Parameters
    ----------
    model : Model or path
        A project, a model file or one of our bioimage.io packages that has learned from dots.
    image : image, glob or plate
        In any form that `open_image` takes.
    out : path, optional
        A CSV file to write the table to.
    diameter, device, axes, voxel_size, channels
        As for `segment`.
    overwrite : bool
        Replace `out` if it exists.

    Returns
    -------
    pandas.DataFrame
        A row for each dot, with its voxel in the columns (z,) y and x. Before them comes ``sample`` if an image holds
        several pictures, and ``file`` for a glob or a plate.

    Raises
    ------
    InputError
        If the model has not learned from dots, an image cannot be used, or `out` may not be written.
    """
    from affseg.pipelines.count import count_all

    path, spec = _optional_path(out, "out"), image_spec(axes, voxel_size, channels)
    opened = open_model(model, None, device, diameter=diameter, monitor=_LOGGING)
    return count_all(opened, image, path, spec, _LOGGING, overwrite=overwrite).dots


def evaluate(segmentation: Any, truth: Any) -> Evaluation:
    """Score a segmentation against the ground truth, over the part of it that the truth covers.

    Parameters
    ----------
    segmentation, truth : labels
        In any form that `open_labels` takes.

    Returns
    -------
    Evaluation
        The numbers of objects that are ``found``, ``missed``, ``merged``, ``split`` and ``extra``; ``ap`` by IoU
        threshold, ``ap50`` and ``mean_ap``; ``voi``; ``rand_error``; and the mean ``surface_distance`` of matched
        objects, in the image's unit.

    Raises
    ------
    InputError
        If either cannot be read, or the two do not lie on one another.
    """
    return compare(segmentation, truth, _LOGGING)


def measure(
    labels: Any,
    out: PathLike | None = None,
    *,
    raw: Any = None,
    inside: Mapping[str, Any] | None = None,
    ring: float | None = None,
    classes: PathLike | None = None,
    overwrite: bool = False,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    channels: Sequence[int] | None = None,
) -> pd.DataFrame:
    """Measure each object's size, shape, position, neighbours and intensities.

    Parameters
    ----------
    labels : labels or glob
        In any form that `open_labels` takes. A glob gives one table for all its files.
    out : path, optional
        A CSV file to write the table to. For several pictures, their counts are written beside it.
    raw : image or glob, optional
        The image whose intensities are measured.
    inside : dict, optional
        Other kinds of object, by name, to relate to these. Each adds the column ``NAME_count``. Labels also add
        ``NAME_area`` or ``NAME_volume``, ``NAME_mean_intensity_N`` and ``outside_NAME_mean_intensity_N``. Dots are a
        CSV file or a pandas table with the columns (z,) y, x, and sample if needed, or an array (n, axes), in voxels.
    ring : float, optional
        The width in pixels of a ring around each object, which keeps clear of its neighbours. It adds ``ring_area``
        or ``ring_volume``, and ``ring_mean_intensity_N``.
    classes : path, optional
        A project in which classes of objects were taught. It adds the columns ``class`` and ``class_confidence``.
    overwrite : bool
        Replace `out` if it exists.
    axes, voxel_size, channels : optional
        How to read `raw`, or without it the labels, as for `open_image`.

    Returns
    -------
    pandas.DataFrame
        A row for each object. Lengths are in the unit that the column ``unit`` names.

    Raises
    ------
    InputError
        If the data cannot be read, the labels do not lie on `raw`, or `out` may not be written.
    """
    from affseg.pipelines.measure import measure_all

    if not isinstance(out, str | os.PathLike | None):
        raise InputError("The second argument is the path of a CSV file. Give the image as raw=...")
    path, project = _optional_path(out, "out"), _optional_path(classes, "classes")
    spec = image_spec(axes, voxel_size, channels)
    return measure_all(
        labels, raw, path, spec, _LOGGING, classes=project, inside=inside, ring=ring, overwrite=overwrite
    ).objects


def _model_and_inputs(
    model: Model | PathLike | None,
    image: Any,
    spec: ImageSpec,
    options: RunOptions,
    settings: SettingsLike,
    device: str | None,
    diameter: float | None,
    hints: AffinityHints,
    trust: bool,
    gather: Callable[..., Inputs] = gather_inputs,
) -> tuple[AffinityModel, Inputs]:
    choices = _choices(settings)
    inputs = gather(image, spec, options, _LOGGING, hints if model_word(model) is ModelWord.NONE else None)
    on_cluster = bool(options.scheduler)
    opened = open_model(
        model, choices, device, diameter=diameter, hints=hints, trust=trust, on_cluster=on_cluster, monitor=_LOGGING
    )
    return opened, inputs


def _open_outputs(result: BatchResult, inputs: Inputs, open_as: Callable[[Any], _Output]) -> _Output | list[_Output]:
    result.raise_for_failures()
    outputs = [open_as(output.path if isinstance(output, Written) else output) for output in result.outputs.values()]
    return outputs[0] if inputs.single else outputs


def _with_notes(image: _Output) -> _Output:
    for note in image.notes:
        _LOGGING.notice(note)
    return image


def _listed(images: Any) -> list[Any]:
    if images is None:
        return []
    return list(images) if isinstance(images, list | tuple) else [images]


def _listed_tables(tables: Any) -> list[Any]:
    """As `_listed`, except that a list of positions is one table."""
    is_one = isinstance(tables, list | tuple) and (not tables or np.ndim(tables[0]) == 1)
    return [tables] if is_one else _listed(tables)


def _path(value: PathLike, parameter: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"'{parameter}' takes a path, and not a {type(value).__name__}. Name a file or a folder.")
    if not str(value).strip():
        raise InputError(f"The path for '{parameter}' is empty. Name a file or a folder.")
    return Path(value).expanduser()


def _optional_path(value: PathLike | None, parameter: str) -> Path | None:
    return None if value is None else _path(value, parameter)


def _choices(settings: SettingsLike) -> Choices:
    if settings is None or isinstance(settings, Mapping):
        return parse_choices(settings or {})
    return read_settings_file(_path(settings, "settings"))


def _log_notice(event: Event) -> None:
    if isinstance(event, Notice):
        logging.getLogger("affseg").warning(event.text)


_LOGGING = Monitor(_log_notice)
