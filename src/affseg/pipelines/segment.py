"""Applying a model to one image, and putting the result in its place once it is whole."""

import contextlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from affseg.annotation.placement import PlacedLabels
from affseg.blockwise.events import Written
from affseg.blockwise.job_lock import discard, locked_job
from affseg.blockwise.runner import Runner, open_runner
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.inference import result_io, whole_image
from affseg.inference.affinity_format import NO_HINTS, AffinityHints
from affseg.inference.models import AnyModel, OwnModel, local_runner
from affseg.inference.precomputed import PrecomputedAffinities
from affseg.inference.region import Region
from affseg.inference.result import Segmentation
from affseg.network.devices import CPU
from affseg.network.model import Model, load_model
from affseg.pipelines.external import is_no_model, open_package
from affseg.progress import NO_MONITOR, Monitor
from affseg.settings.choices import Choices, parse_choices, watershed_choices
from affseg.store import unfinished
from affseg.store.atomic import flush, put_in_place, remove
from affseg.store.image import Image, Labels
from affseg.store.keys import key_of
from affseg.store.paths import stem_of
from affseg.store.project import Project, is_project
from affseg.store.saving import is_tiff, save
from affseg.training.device_choice import choose_device

_KEY_LETTERS = 12
_WORK = "job-"


def ready_model(
    model: Model | str | os.PathLike[str] | None,
    choices: Choices,
    device: str | None,
    *,
    diameter: float | None = None,
    layout: AffinityHints = NO_HINTS,
    trust: bool = False,
    on_cluster: bool = False,
    monitor: Monitor = NO_MONITOR,
) -> AnyModel:
    """A model, or the one at a path, with the user's watershed settings and on their device.

    `diameter` is that of the objects to be found, in pixels. `layout` and `trust` are for other programs' models.
    `on_cluster`, the device is the workers', and this computer need not have one.
    """
    if model is None or is_no_model(model):
        _refuse_diameter(diameter, "Affinities that are given")
        return PrecomputedAffinities(layout, choices)
    if not isinstance(model, Model | str | os.PathLike):
        raise InputError(f"Expected a model, or the path of one, not {type(model).__name__}.")
    here = "cpu" if on_cluster else device
    if isinstance(model, Model):
        own = model.adjusted(choices, choose_device(here, monitor) if here else None)
    else:
        path, chosen = Path(model).expanduser(), choose_device(here, monitor)
        if foreign := open_package(path, layout, choices, chosen, trust=trust, for_workers=device):
            _refuse_diameter(diameter, "Other programs' models")
            return foreign
        own = own_model(path, choices, chosen)
    if layout != NO_HINTS:
        raise InputError("This model knows its own offsets and polarity. Leave those out, or give 'none' as the model.")
    return OwnModel(own, device, diameter)


def _refuse_diameter(diameter: float | None, subject: str) -> None:
    if diameter:
        raise InputError(f"{subject} state no size of objects to resample to. Leave the diameter out.")


def own_model(path: Path, choices: Choices, device: torch.device = CPU) -> Model:
    """One of our own. A project's comes with the watershed settings that were chosen in it."""
    remembered = watershed_choices(parse_choices(Project(path).manifest.choices)) if is_project(path) else {}
    return load_model(path, device).adjusted(remembered | choices)


@dataclass(frozen=True)
class Predicting:
    """Making the network's outputs. Without a `dtype` they are uint8 in a file, and float32 in memory."""

    dtype: str | None = None
    key_name = "Predicting"

    def __post_init__(self) -> None:
        if self.dtype not in (None, "uint8", "float32"):
            raise InputError(f"Outputs cannot be stored as {self.dtype}. Choose 'uint8' or 'float32'.")

    def paths(self, out: Path) -> list[Path]:
        return [out]

    def bytes_a_voxel(self, region: Region) -> float:
        return whole_image.output_bytes(region, self.dtype or np.uint8)

    def in_memory(self, region: Region, runner: Runner, monitor: Monitor) -> Image:
        return whole_image.predict_image(region, None, runner, monitor, self.dtype or np.float32)

    def write(self, region: Region, work: Path, out: Path, runner: Runner, monitor: Monitor) -> Written:
        outputs = whole_image.predict_image(region, work, runner, monitor, self.dtype or np.uint8)
        if is_tiff(out):
            save(outputs, work / out.name, monitor)
        _move(work / (out.name if is_tiff(out) else whole_image.IMAGE), out)
        return Written(out, outputs.channels, "channels")


@dataclass(frozen=True)
class Segmenting:
    """Making objects. With `keep_affinities`, the network's outputs are written beside them, as 8 bits."""

    keep_affinities: bool = False
    key_name = "Segmenting"

    def paths(self, out: Path) -> list[Path]:
        return [out, out.with_name(f"{stem_of(out.name)}_affinities.zarr")][: 1 + self.keep_affinities]

    def bytes_a_voxel(self, region: Region) -> float:
        return whole_image.segmentation_bytes(region, keep_outputs=self.keep_affinities)

    def in_memory(self, region: Region, runner: Runner, monitor: Monitor) -> Labels:
        if self.keep_affinities:
            raise InputError("Affinities are kept beside the output, so give a path for that.")
        return whole_image.segment_image(region, None, runner, monitor).objects

    def write(self, region: Region, work: Path, out: Path, runner: Runner, monitor: Monitor) -> Written:
        # One block has nothing to resume from, and for a small picture the files would take longer than the network.
        folder = work / "segmentation" if len(region.plan) > 1 or self.keep_affinities or runner.is_remote else None
        made = whole_image.segment_image(region, folder, runner, monitor, keep_outputs=self.keep_affinities)
        if is_tiff(out):
            save(made.objects, work / out.name, monitor)
        else:
            whole_image.write_objects(made.objects, region, work, runner, monitor)
        if folder and made.outputs:
            _move(folder / result_io.OUTPUTS, self.paths(out)[1])
        _move(work / (out.name if is_tiff(out) else whole_image.IMAGE), out)
        return Written(out, made.count)


Product = Predicting | Segmenting


def write_to(
    out: Path, product: Product, region: Region, runner: Runner, monitor: Monitor, *, overwrite: bool
) -> Written:
    """Make the product beside `out`, where a later run of the same job goes on with it, and then move it there."""
    folder, key = unfinished.folder_for(out), key_of(region.key, product)
    with locked_job(folder, key, str(out), overwrite=overwrite) as is_resumed:
        for other in [] if is_resumed else list(folder.glob(f"{_WORK}*")):
            remove(other)
        # The workers of a run that was killed may still be writing, so each job has a folder of its own.
        written = product.write(region, folder / f"{_WORK}{key[:_KEY_LETTERS]}", out, runner, monitor)
        discard(folder)
    with contextlib.suppress(OSError):
        folder.rmdir()
    return written


def segment_into(
    model: AnyModel,
    image: Image,
    results: Path,
    monitor: Monitor,
    *,
    scheduler: str | None = None,
    keep_outputs: bool = False,
    box: Box | None = None,
    mask: PlacedLabels | None = None,
) -> Segmentation:
    """A segmentation that stays whole, with its model, in a folder of `results` that is named for the job.

    The same call goes on with one that is unfinished, and opens one that is finished.
    """
    region = Region(model, image, box, mask, monitor=monitor)
    key = key_of(region.key, keep_outputs)
    folder = results / f"segmentation-{key[:_KEY_LETTERS]}"
    if result_io.is_segmentation(folder):
        return replace(result_io.open_segmentation(folder, image), source=lambda: region.whole)
    region.tell_differences(monitor)
    with (
        runner_for(scheduler, len(region.blocks)) as runner,
        locked_job(folder, key, "This segmentation", overwrite=True),
    ):
        if isinstance(region.model, OwnModel):
            region.model.model.save(folder / result_io.MODEL)
        made = whole_image.segment_image(region, folder, runner, monitor, keep_outputs=keep_outputs, live=True)
        unfinished.unmark(folder)
    return made


def runner_for(scheduler: str | None, items: int) -> contextlib.AbstractContextManager[Runner]:
    return open_runner(scheduler, local_runner(items))


def _move(image: Path, out: Path) -> None:
    flush(image)
    put_in_place(image, out)
