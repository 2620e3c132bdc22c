"""A project's whole-image results: a folder for each image, and in that one for each run. Does not load torch."""

import datetime
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from affseg.analysis.correcting.corrections import Corrections
from affseg.geometry import Box
from affseg.inference.result import FRAGMENTS, Segmentation, is_of_newer_format, is_segmentation
from affseg.pipelines.image_names import name_of
from affseg.progress import Monitor
from affseg.store.atomic import remove
from affseg.store.image import Image
from affseg.store.project import CORRECTIONS, Project

#: The number of finished results that `prune` leaves of one image, beside all that have corrections.
MAX_RESULTS = 3
#: Of the name of an image in that of its folder. Windows limits the length of a path.
_MAX_NAME_LENGTH = 32


@dataclass(frozen=True)
class ResultIndex:
    """The finished results of one image by their titles, the latest first; and whether the last run is unfinished."""

    results: dict[str, Path]
    is_interrupted: bool = False


def results_folder_of(project: Project, image: Image) -> Path:
    """The folder for the results of `image`: its name, and a hash of some voxels, by which it is found after a move."""
    digest = hashlib.sha256(repr((image.samples, image.shape)).encode())
    for sample in sorted({0, image.samples - 1}):
        for box in _naming_boxes(image):
            voxels = image.read(box, sample)
            digest.update(voxels.astype(voxels.dtype.newbyteorder("<"), copy=False).tobytes())
    key = digest.hexdigest()[:12]
    name = "_".join(re.findall(r"[A-Za-z0-9]+", name_of(project, image) or ""))[:_MAX_NAME_LENGTH] or "image"
    return min(project.results.glob(f"*-{key}"), default=project.results / f"{name}-{key}")


def _naming_boxes(image: Image) -> list[Box]:
    """All of a small image, and 32 tiles of a large one. This must never change, or projects lose their results."""
    if image.box.size <= 2**22:
        return [image.box]
    ndim = len(image.shape)
    tile, strides = (2, 128, 128)[-ndim:], (7, 13, 1)[-ndim:]
    # Along each axis, the probes lie at the middles of 32 equal parts. The strides shuffle them.
    voxels = [
        [(2 * (probe * stride % 32) + 1) * length // 64 for stride, length in zip(strides, image.shape, strict=True)]
        for probe in range(32)
    ]
    return [Box.of_voxel(voxel).snap(tile) & image.box for voxel in voxels]


def read_result_index(image_folder: Path) -> ResultIndex:
    finished = results_in(image_folder)
    times = {folder: (folder / FRAGMENTS).stat().st_mtime for folder in finished}
    numbers = {folder: number for number, folder in enumerate(sorted(times, key=times.__getitem__), 1)}

    def title(folder: Path) -> str:
        when = datetime.datetime.fromtimestamp(times[folder])
        corrected = ", corrected" if has_corrections(folder) else ""
        return f"{numbers[folder]}: {when:%d %b %H:%M}{corrected}"

    is_interrupted = _runs_in(image_folder)[:1] != finished[:1]
    return ResultIndex({title(folder): folder for folder in finished}, is_interrupted)


def results_in(*image_folders: Path) -> list[Path]:
    """The finished results in the folders of these images, the last to be made or chosen first."""
    return [folder for folder in _runs_in(*image_folders) if is_segmentation(folder)]


def has_corrections(folder: Path) -> bool:
    return (folder / CORRECTIONS).exists()


def prune(image_folder: Path, in_use: Path | None) -> None:
    """Delete old results, and interrupted runs but for the last. Nothing that was corrected is deleted."""
    finished = results_in(image_folder)
    unfinished = [folder for folder in _runs_in(image_folder) if folder not in finished]
    for folder in (*finished[MAX_RESULTS:], *unfinished[1:]):
        if folder != in_use and not (has_corrections(folder) or is_of_newer_format(folder)):
            remove(folder)


def _runs_in(*image_folders: Path) -> list[Path]:
    folders = (folder for image_folder in image_folders for folder in image_folder.glob("segmentation-*"))
    return sorted(folders, key=lambda folder: folder.stat().st_mtime_ns, reverse=True)


def open_corrections(result: Segmentation, folder: Path, monitor: Monitor) -> Corrections:
    """Open the corrections of the segmentation saved in `folder`, with a notice if some are damaged."""
    corrections = Corrections(result, folder / CORRECTIONS)
    if corrections.damage:
        monitor.notice(corrections.damage)
    return corrections
