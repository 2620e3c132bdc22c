"""Outlining an object for each of many prompts, and getting the weights of SAM, which helps with that."""

import contextlib
import importlib.util
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from affseg.errors import InputError
from affseg.geometry import Box, Shape
from affseg.inference.outline import NoRoomError, Outline, Outliner
from affseg.pipelines.prompts import PromptRow
from affseg.progress import NO_MONITOR, Monitor
from affseg.store.image import Image, ImageSpec, Labels, standard_shape, stored_like
from affseg.store.lazy import LazyArray
from affseg.store.sam_files import (
    SAM_NOT_INSTALLED,
    SAM_REPOSITORY,
    SamChoice,
    check_sam_folder,
    download_from_hub,
    hub_cache_folder,
    read_sam_choice,
    write_sam_choice,
)

SAM_OFFER = (
    f"Some outlines are a little better with the Segment Anything Model ({SAM_REPOSITORY}, Apache-2.0 licence). "
    "Download its 156 MB from huggingface.co? Your images stay on this computer."
)
#: SAM's scale follows from the objects of so many of a picture's prompts.
_PROMPTS_FOR_SIZE = 9


def is_sam_installed() -> bool:
    """Whether the packages that SAM needs are there. Its weights may not be."""
    return importlib.util.find_spec("transformers") is not None


def find_sam() -> Path | None:
    """The folder of SAM's weights: the one that the user chose, or else the hub's cache. Never uses the network."""
    if not is_sam_installed():
        return None
    chosen = read_sam_choice().folder
    for folder in filter(None, (Path(chosen) if chosen else None, hub_cache_folder())):
        with contextlib.suppress(InputError):
            check_sam_folder(folder)
            return folder
    return None


def should_offer_sam() -> bool:
    """Whether to ask the user the question `SAM_OFFER`."""
    return is_sam_installed() and not read_sam_choice().declined and find_sam() is None


def decline_sam() -> None:
    """Remember that the user does not want the download. If that cannot be written, they are asked again."""
    with contextlib.suppress(OSError):
        write_sam_choice(read_sam_choice().model_copy(update={"declined": True}))


def use_sam_folder(path: Path | str) -> Path:
    """Remember a folder of SAM's weights. Raises InputError if it holds none."""
    folder = Path(path).expanduser().absolute()
    check_sam_folder(folder)
    write_sam_choice(SamChoice(folder=str(folder)))
    return folder


def download_sam(monitor: Monitor = NO_MONITOR) -> Path:
    """Download SAM's weights, and remember their folder. After an InputError or `Cancelled`, all is as before."""
    if not is_sam_installed():
        raise InputError(SAM_NOT_INSTALLED)
    return use_sam_folder(download_from_hub(monitor))


def outline_prompts(image: Image, rows: Sequence[PromptRow], device: str | None, monitor: Monitor) -> Labels:
    """Lazy labels in which the object of row n has the id n + 1. SAM helps if its weights are on this computer."""
    outliner = Outliner(find_sam(), device)
    uses_sam = outliner.load_sam(monitor)
    monitor.notice(_describe_networks(outliner.sam, uses_sam=uses_sam))
    canvas = _Canvas(image, len(rows))
    done = 0
    for sample in sorted({row.sample for row in rows}):
        waiting = [number for number, row in enumerate(rows) if row.sample == sample]
        diameter = _typical_diameter(image, [rows[n] for n in waiting], device) if uses_sam else None
        # A box is surer of its object than a click is, and a small box than a large one around it.
        waiting.sort(key=lambda n: box.size if (box := rows[n].prompt.box) else math.inf)
        while waiting:
            monitor.progress("Outlining", done, len(rows))
            number = waiting.pop(0)
            reserved = [voxel for n in waiting for voxel in rows[n].prompt.inside]
            outliner.prepare(image, sample, rows[number].prompt.place, diameter, monitor.quiet())
            try:
                canvas.add(number, sample, _outline(outliner, image, rows[number], reserved, diameter, canvas, monitor))
            except NoRoomError:
                monitor.notice(
                    f"{rows[number].place} lies in the object of another prompt, so id {number + 1} is unused."
                )
            done += 1
    return Labels(stored_like(canvas, image, "the outlines"), ImageSpec())


class _Canvas(LazyArray):
    """Outlines as an array of ids, (samples,) *space, that takes memory only for the objects."""

    def __init__(self, image: Image, count: int) -> None:
        super().__init__(standard_shape(image), np.uint32)
        self._has_samples = image.samples > 1
        self._outlines: dict[int, Outline] = {}
        #: (prompts, 2, axes): the start and the stop of each outline's box, which is empty until it is added.
        self._corners = np.zeros((count, 2, self.ndim), np.int64)

    def add(self, number: int, sample: int, outline: Outline) -> None:
        box = self._in_array(outline.box, sample)
        self._outlines[number] = Outline(box, outline.mask.reshape(box.shape))
        self._corners[number] = box.start, box.stop

    def ids(self, box: Box, sample: int) -> np.ndarray:
        """The ids, (*space), in a box of the image."""
        return self.read_box(self._in_array(box, sample)).reshape(box.shape)

    def read_box(self, box: Box) -> np.ndarray:
        ids = np.zeros(box.shape, self.dtype)
        meets = ((self._corners[:, 0] < box.stop) & (self._corners[:, 1] > box.start)).all(1)
        for number in np.flatnonzero(meets).tolist():
            outline = self._outlines[number]
            shared = outline.box & box
            ids[shared.within(box)][outline.mask[shared.within(outline.box)]] = number + 1
        return ids

    def _in_array(self, box: Box, sample: int) -> Box:
        return Box((sample, *box.start), (sample + 1, *box.stop)) if self._has_samples else box


def _outline(
    outliner: Outliner,
    image: Image,
    row: PromptRow,
    reserved: list[Shape],
    diameter: float | None,
    canvas: _Canvas,
    monitor: Monitor,
) -> Outline:
    """The object of one row, beside those on the `canvas`, and without the clicks that are `reserved` for others."""
    prompt = row.prompt
    while True:
        found = outliner.outline(
            image, row.sample, prompt, None, diameter, lambda box: canvas.ids(box, row.sample), monitor
        )
        covered = tuple(voxel for voxel in reserved if found.holds(voxel) and voxel not in prompt.inside)
        if not covered:
            return found
        prompt = replace(prompt, outside=prompt.outside + covered)


def _typical_diameter(image: Image, rows: list[PromptRow], device: str | None) -> float:
    """The median diameter, in pixels, of the largest sections of a few of the rows' objects."""
    outliner = Outliner(None, device)
    few = rows[:: math.ceil(len(rows) / _PROMPTS_FOR_SIZE)]
    areas = [outliner.outline(image, row.sample, row.prompt).mask.sum((-2, -1)).max() for row in few]
    return 2 * math.sqrt(np.median(areas) / math.pi)


def _describe_networks(sam: Path | None, *, uses_sam: bool) -> str:
    if uses_sam:
        return f"Outlining with the built-in network, and with SAM from {sam}."
    alone = "Outlining with the built-in network alone."
    return f"{alone} To add SAM, run: hf download {SAM_REPOSITORY}" if should_offer_sam() else alone
