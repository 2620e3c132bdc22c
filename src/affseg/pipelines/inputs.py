"""Which images a model is applied to, which part of each, and where the results go. Does not load torch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from affseg.annotation.file_matching import Match, masks_by_name, match_images
from affseg.annotation.placement import PlacedLabels
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.inference.affinity_format import AffinityHints
from affseg.inference.precomputed import axes_for
from affseg.progress import Monitor
from affseg.store.browsing import stacking_note
from affseg.store.experiment import Experiment, Picture, find_experiment, is_experiment_pattern
from affseg.store.formats.dispatch import separate_images
from affseg.store.image import FileGroup, Image, ImageSpec
from affseg.store.opening import as_image, as_labels
from affseg.store.paths import is_url, stem_of
from affseg.store.saving import check_output, is_one_file, is_own_result

_Inputs = TypeVar("_Inputs", bound="Inputs")


@dataclass(frozen=True)
class Roi:
    """The part of an image to work on: a box, within it any mask, and one sample or, if that is None, all."""

    image: Image
    box: Box
    mask: PlacedLabels | None
    sample: int | None


@dataclass(frozen=True)
class RunOptions:
    """The user's options for applying a model, from the command line, from Python or from the window."""

    #: The output. For many images it is a folder, or a path whose last part has a star for each image's name.
    out: Path | None = None
    box: Sequence[slice] | None = None
    #: A path, a glob, an array or open labels. The result is 0 wherever it is 0.
    mask: Any = None
    #: Whether a segmentation comes with the network's outputs. None leaves it to the pipeline.
    keep_outputs: bool | None = None
    #: The address of a dask cluster.
    scheduler: str | None = None
    overwrite: bool = False

    def roi(self, image: Image, sample: int | None = None) -> Roi:
        """The box and the mask in the voxels of `image`. Refuses those that do not fit it."""
        box = image.box if self.box is None else image.box_of(self.box)
        if not box.size:
            raise InputError(f"The box holds no voxel of {image.name}, which is {image.describe()}. Correct it.")
        mask = None if self.mask is None else PlacedLabels(as_labels(self.mask, like=image), image)
        return Roi(image, box, mask, sample)

    def check_outputs(self, out: Path, roi: Roi, *, replacing: bool = False) -> None:
        """Refuse `out`, and any affinities beside it, if they may not be written. `replacing` acts as `overwrite`."""
        inputs = [roi.image, roi.mask.labels] if roi.mask else [roi.image]
        check_output(out, inputs, overwrite=self.overwrite or replacing)
        if self.keep_outputs:
            check_output(affinities_path(out), inputs, overwrite=self.overwrite or replacing)


@dataclass(frozen=True)
class Inputs:
    """One image, or a batch of named images, which are opened one at a time on whichever computer does the work."""

    matches: Sequence[Match]
    #: The glob, which distinguishes batches that write into the same folder.
    pattern: str
    spec: ImageSpec
    options: RunOptions
    #: The open image, if there is only one. Its output has been checked.
    single: Roi | None = None
    #: The open image whose samples the matches are, if they are.
    series: Image | None = None

    def open(self, match: Match, monitor: Monitor) -> Roi:
        spec = self.spec.model_copy(update={"files": match.files}) if isinstance(match, _PictureMatch) else self.spec
        image = self.series or open_raw(match.image, spec, monitor)
        return replace(self.options, mask=match.mask).roi(image, match.sample)

    def output_of(self, match: Match) -> Path | None:
        out = self.options.out
        if out is None or match.name is None:
            return out
        # The name of an experiment's picture starts with its subfolders.
        *folders, name = match.name.split("/")
        return self.place.joinpath(*folders, out.name.replace("*", name) if "*" in out.name else f"{name}.zarr")

    @property
    def place(self) -> Path:
        """The folder that the outputs of a batch go to."""
        out = self.options.out or Path()
        return out.parent if "*" in out.name else out


@dataclass(frozen=True, kw_only=True)
class ExperimentInputs(Inputs):
    """The pictures of an experiment, whose matches are named by their stems."""

    experiment: Experiment

    @property
    def pictures(self) -> list[Picture]:
        """Those that are to be segmented."""
        stems = {match.name for match in self.matches}
        return [picture for picture in self.experiment.pictures if picture.stem in stems]


@dataclass(frozen=True)
class _PictureMatch(Match):
    files: FileGroup | None = None


def gather_inputs(
    images: Any, spec: ImageSpec, options: RunOptions, monitor: Monitor, affinities: AffinityHints | None = None
) -> Inputs:
    """An image; each match of a glob; each field of a plate; or, if the output has a star, each time point.

    Mistakes are refused here, and not after the seconds that loading a network takes. With `affinities` the images
    hold those, and are read with a channel for each offset.
    """
    matches = [
        replace(match, image=_absolute(match.image), mask=_absolute(match.mask))
        for match in match_images(images, None, options.mask, monitor)
    ]
    if affinities and not spec.axes:
        spec = spec.model_copy(update={"axes": axes_for(as_image(matches[0].image), affinities)})
    out = options.out.expanduser() if options.out else None
    is_pattern = out is not None and "*" in out.name
    series = None
    if is_pattern and matches[0].name is None:
        series = open_raw(matches[0].image, spec, monitor)
        count = series.samples
        if count == 1:
            raise InputError(f"{out} is a pattern, but there is only one image. Name the output in full.")
        digits = len(str(count - 1))
        matches = [replace(matches[0], name=f"t{n:0{digits}}", sample=n) for n in range(count)]
    pattern = str(_absolute(images)) if isinstance(images, str | os.PathLike) else ""
    inputs = Inputs(matches, pattern, spec, replace(options, out=out), series=series)
    if matches[0].name is None:
        roi = inputs.open(matches[0], monitor)
        if out:
            options.check_outputs(out, roi)
        return replace(inputs, single=roi)
    _check_folder(out)
    return _without_outputs(inputs)


def gather_to_segment(
    images: Any, spec: ImageSpec, options: RunOptions, monitor: Monitor, affinities: AffinityHints | None = None
) -> Inputs:
    """As `gather_inputs`. But raw images that a pattern with ** names are an experiment, if there is an output."""
    if not (options.out and is_experiment_pattern(images)) or affinities:
        return gather_inputs(images, spec, options, monitor, affinities)
    out = options.out.expanduser()
    experiment = find_experiment(Path(images), monitor, outputs=out if "*" in out.name else out / "*.zarr")
    inputs = gather_experiment(experiment, _absolute(images), spec, options)
    for sentence in experiment.describe():
        monitor.notice(sentence)
    return inputs


def gather_experiment(experiment: Experiment, pattern: str, spec: ImageSpec, options: RunOptions) -> ExperimentInputs:
    """The pictures of an `experiment`, each with its mask. `pattern` tells its batch from others in the same folder."""
    out = options.out and options.out.expanduser()
    _check_folder(out)
    masks = separate_images(options.mask)
    mask_paths = {os.path.realpath(path) for path in (masks or {}).values()}
    pictures = [picture for picture in experiment.pictures if picture.source.path not in mask_paths]
    if not pictures:
        reason = f"{experiment.incomplete[0].name}: {experiment.incomplete[0].reason}" if experiment.incomplete else ""
        raise InputError(f"The files in {experiment.folder} make no whole picture. {reason}".strip())
    # A pattern names its matches by their folders and files, with underscores between.
    names = [picture.stem.replace("/", "_") for picture in pictures]
    mask_of = masks_by_name(names, masks) if masks else dict.fromkeys(names, options.mask)
    matches = [
        _PictureMatch(picture.source.path, None, _absolute(mask_of[name]), picture.stem, files=picture.source.files)
        for picture, name in zip(pictures, names, strict=True)
    ]
    return _without_outputs(ExperimentInputs(matches, pattern, spec, replace(options, out=out), experiment=experiment))


def affinities_path(out: Path) -> Path:
    """Where the network's outputs are written, beside the objects at `out`."""
    return out.with_name(f"{stem_of(out.name)}_affinities.zarr")


def image_spec(axes: str | None, voxel_size: Sequence[float] | None, channels: Sequence[int] | None) -> ImageSpec:
    """How to read an image, from the user's arguments."""
    try:
        return ImageSpec.model_validate({"axes": axes, "voxel_size": voxel_size, "channels": channels})
    except ValidationError as error:
        raise InputError(
            f"The {error.errors()[0]['loc'][0]} cannot be used. Axes are letters such as 'czyx', a voxel size is "
            "one number for each spatial axis, and channels are a list of whole numbers from 0."
        ) from None


def open_raw(data: Any, spec: ImageSpec, monitor: Monitor) -> Image:
    """Open an image, with a notice for each doubt about how it is read."""
    image = as_image(data, spec)
    for note in image.notes:
        monitor.notice(note)
    if not spec.axes and (warning := stacking_note(image)):
        monitor.notice(warning)
    return image


def _check_folder(out: Path | None) -> None:
    if out and "*" not in out.name and (out.is_file() or is_one_file(out)):
        raise InputError(f"Each of the images gets an output, so {out} must be a folder, or like out/*.tif")


def _without_outputs(inputs: _Inputs) -> _Inputs:
    """Where outputs lie beside their images, the glob matches those of an earlier run too, which are left out.

    An output that would land on any other input of the batch is refused.
    """
    images = {os.path.realpath(match.image): match.image for match in inputs.matches if isinstance(match.image, str)}
    masks = {os.path.realpath(match.mask) for match in inputs.matches if isinstance(match.mask, str)}
    earlier = set()
    for match in inputs.matches:
        out = inputs.output_of(match)
        for path in map(os.path.realpath, (out, affinities_path(out)) if out else ()):
            is_other_image = path in images and images[path] != match.image
            if path in masks or (is_other_image and not is_own_result(Path(path))):
                raise InputError(
                    f"The result of {match.image} would replace {path}, which is an input too. "
                    "Name the outputs in another way, or put them in a folder of their own."
                )
            if is_other_image:
                earlier.add(images[path])
    return replace(inputs, matches=[m for m in inputs.matches if not (isinstance(m.image, str) and m.image in earlier)])


def _absolute(data: Any) -> Any:
    """A path as an absolute string, since a cluster's workers have another working directory. Arrays pass through."""
    is_path = isinstance(data, str | os.PathLike) and not is_url(data) and str(data).strip()
    return str(Path(data).expanduser().absolute()) if is_path else data
