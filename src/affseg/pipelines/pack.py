"""Packing a project: a small copy that refers to nothing outside itself, and trains as the project does.

Its raw images have the size and place of the originals, but hold only what lies around the labels and the boxes in
which intensities are measured. So they are normalised alike, and held-back cells and snapshots fit both.
torch is loaded only to copy a starting model.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from affseg.annotation.dots import DotLabels
from affseg.annotation.painting import Painting
from affseg.annotation.pair import KEEPS_ZEROS, Pair
from affseg.annotation.survey import block_grid
from affseg.annotation.voxel_classes import ClassLabels
from affseg.geometry import Box, Shape, with_z
from affseg.inference.domain_shift import appearance_boxes
from affseg.inference.normalise import scaling_parts
from affseg.ops.background import FILL_REACH
from affseg.ops.codes import BACKGROUND, UNPAINTED
from affseg.pipelines.datatypes import TrainingData
from affseg.pipelines.image_names import name_of
from affseg.pipelines.project import GENERAL_START, StartingPoint
from affseg.progress import Monitor
from affseg.settings.choices import Choices
from affseg.store.atomic import copy_finished
from affseg.store.excerpt import write_excerpt, writing_empty_chunks
from affseg.store.image import Image, ImageSpec, standard_axes, standard_index
from affseg.store.project import LoadedRecord, PairRecord, Project, building_project
from affseg.store.zarr_write import create_image

#: The pixels of raw that are copied on each side of a label, by the number of axes. No default patch reaches further.
MARGIN = {2: 256, 3: 160}
_MIN_PLANES, _MAX_PLANES = 16, 64


def pack(
    project: Project,
    data: TrainingData,
    choices: Choices,
    folder: Path,
    monitor: Monitor,
    *,
    network: bool,
    start: StartingPoint | None = None,
) -> int:
    """Write the copy to `folder`, and return its bytes. Without `network`, it trains from `start`, or from nothing."""
    project.check_copy(folder)
    with building_project(folder.expanduser().resolve()) as scratch:
        copy = Project(scratch)
        # Painting may continue, so all that follows reads the painting from this copy of it.
        training_parts = project.training_parts if network else ()
        copy_parts(project, copy, project.annotations, project.general_path, *training_parts)
        training, validation = (
            tuple(_pack_pair(pair, project, copy, f"{role}-{n}", monitor) for n, pair in enumerate(pairs, 1))
            for role, pairs in (("training", data.training), ("validation", data.validation))
        )
        held_back = project.manifest.held_back if network else None
        copy.update(training=training, validation=validation, choices=choices, held_back=held_back)
        named = zip(training, (name_of(project, pair.raw) for pair in data.training), strict=True)
        copy.name_images({record.raw.key: name for record, name in named if name})
        if start and start != GENERAL_START:
            _pack_start(start, copy)
        return sum(path.stat().st_size for path in scratch.rglob("*") if path.is_file())


def copy_parts(source: Project, target: Project, *parts: Path) -> None:
    target.folder.mkdir(parents=True, exist_ok=True)
    for part in filter(Path.exists, parts):
        copy_finished(part, target.folder / part.relative_to(source.folder))


def known_boxes(pair: Pair, monitor: Monitor) -> Iterator[tuple[int, Box]]:
    """Samples and boxes that hold every voxel from which training can learn."""
    cells = _cells_in_reach(pair)
    for done, (sample, cell) in enumerate(cells, 1):
        is_known = pair.read_codes(cell, sample) >= BACKGROUND
        if is_known.any():
            axes = set(range(is_known.ndim))
            spans = [np.flatnonzero(is_known.any(tuple(axes - {axis}))) for axis in sorted(axes)]
            box = Box(tuple(int(span[0]) for span in spans), tuple(int(span[-1]) + 1 for span in spans))
            yield sample, box.shift(cell.start)
        monitor.progress("Finding the labels", done, len(cells))


def _pack_start(start: StartingPoint, copy: Project) -> None:
    from affseg.network.devices import CPU
    from affseg.network.model import load_model

    load_model(start.path, CPU, allow_pretrained=True).save(copy.loaded_path)
    copy.update(loaded=LoadedRecord(name=start.name, is_start=True))


def _pack_pair(pair: Pair, project: Project, copy: Project, name: str, monitor: Monitor) -> PairRecord:
    raw = pair.raw
    labels = Path(pair.labels.source.path or "")
    if labels.is_relative_to(project.annotations):
        pair = Painting(copy.annotations / labels.parent.relative_to(project.annotations), raw).pair
        marked = filter(None, (pair, ClassLabels(copy).marks_on(pair)))
        known = [place for labelled in marked for place in known_boxes(labelled, monitor)]
        if dotted := DotLabels(copy).on(pair):
            known += dotted.marked_boxes()
        sources = [painted.source for painted in (pair.labels, pair.mask) if painted]
    else:
        known = list(known_boxes(pair, monitor))
        sources = _write_labels(pair, known, copy.copies, name, monitor)
    parts = [(sample, box.grow(_margin(raw))) for sample, box in known]
    scaling = {sample: [box for box, _ in scaling_parts(raw, sample, {})] for sample in {sample for sample, _ in known}}
    for sample, boxes in scaling.items():
        reach = with_z((FILL_REACH, FILL_REACH), len(raw.shape), 0)
        parts += [(sample, box.grow(reach)) for box in appearance_boxes(raw, sample, boxes)]
    excerpt = write_excerpt(raw, parts, scaling, copy.copies / f"{name}-raw.zarr", block_grid(len(raw.shape)), monitor)
    references = [copy.refer_to(source) for source in (excerpt, *sources)]
    return PairRecord(raw=references[0], labels=references[1], mask=references[2], sparse=pair.sparse)


def _write_labels(
    pair: Pair, known: list[tuple[int, Box]], folder: Path, name: str, monitor: Monitor
) -> list[ImageSpec]:
    """Write the labels and their mask, in the raw's voxels and over the region that the labels cover."""
    raw, region = pair.raw, pair.region
    grid = block_grid(len(raw.shape))
    paths = [folder / f"{name}-{role}.zarr" for role in ("labels", "mask")]
    axes, frame = standard_axes(raw), raw.frame.starting_at(region.start)
    shape = (raw.samples, *region.shape) if raw.samples > 1 else region.shape
    accepted = sorted(map(pair.coder.code_of, pair.accepted))
    attributes: dict[str, Any] = {"accepted": accepted, KEEPS_ZEROS: True, "image-label": {}}
    ids = create_image(paths[0], axes, shape, np.int32, frame, grid, **attributes)
    mask = create_image(paths[1], axes, shape, np.uint8, frame, grid)
    labelled = set(pair.labelled_cells(grid))
    for done, (sample, box) in enumerate(known, 1):
        cell = next(box.cells(grid))
        codes = pair.read_codes(cell & region, sample)
        index = standard_index(raw, (cell & region).shift(np.negative(region.start)), sample)
        if (sample, cell) in labelled:
            # A picture without any object is still one to learn background from. Hidden voxels stay negative.
            writing_empty_chunks(ids)[index] = np.where(codes == UNPAINTED, 0, codes)
        mask[index] = codes == BACKGROUND if pair.sparse else codes >= BACKGROUND
        monitor.progress("Copying the labels", done, len(known))
    return [ImageSpec(path=str(path)) for path in paths]


def _cells_in_reach(pair: Pair) -> list[tuple[int, Box]]:
    grid = block_grid(len(pair.raw.shape))
    cells = pair.labelled_cells(grid)
    if pair.sparse:
        return cells
    # Where labels are complete, the empty space that a patch reaches into is background.
    margin = _margin(pair.raw)
    return sorted({(sample, near) for sample, cell in cells for near in (cell.grow(margin) & pair.region).cells(grid)})


def _margin(raw: Image) -> Shape:
    pixels = MARGIN[len(raw.shape)]
    planes = math.ceil(pixels * raw.voxel_size[-1] / raw.voxel_size[0])
    return with_z((pixels, pixels), len(raw.shape), min(max(planes, _MIN_PLANES), _MAX_PLANES))
