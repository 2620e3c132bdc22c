"""Label images that hold no instance labels: masks of two values, outlines, and raw images passed by mistake."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from affseg.annotation.placement import PlacedLabels
from affseg.errors import InputError
from affseg.geometry import Box, with_z
from affseg.ops.masks import Phase
from affseg.progress import Monitor
from affseg.store.image import Labels
from affseg.store.zarr_write import default_chunks

#: Among objects that fill an image, ids change this often only if they are two pixels wide.
_MAX_CHANGE_RATE = 0.4
_MIN_PAIRS = 200
#: The planes of a mask from which its background is told, and the side of the part of each.
_MAX_PROBES, _PROBE_SIDE = 7, 2048
#: In pixels, of the lines of a drawing.
_MAX_LINE_WIDTH = 4.5


class OutlinesOnly(InputError):
    """A mask holds the outlines of its objects, and not their insides."""


@dataclass(frozen=True)
class SplitMask:
    """The connected components of a mask as objects. A project remembers this, and splits the file again."""

    objects: Labels
    #: What the file is, such as "a binary mask", to follow "is".
    kind: str


def checked_objects(labels: Labels, monitor: Monitor, *, sparse: bool = False) -> Labels:
    """The objects that the user's `labels` stand for, with a notice for each doubt about them.

    In `sparse` labels a single id is the first object that was painted, and so they are never a mask.
    """
    for note in labels.notes:
        monitor.notice(note)
    mask = None if sparse else split_mask(labels)
    if mask is None:
        warn_if_intensities(labels, monitor)
        return labels
    monitor.notice(f"{labels.name} is {mask.kind}, so each connected piece of it is taken for one object.")
    return mask.objects


def split_mask(labels: Labels) -> SplitMask | None:
    """None unless `labels` have only two values, and more than one object. Finding out may take reading them all."""
    found = None if labels.source.components else _two_values(labels)
    if found is None:
        return None
    low, high, probes = found
    # A file that says it holds labels has 0 for its background, however strange its objects are.
    is_stated = low == 0 and "image-label" in labels.stored.attributes
    verdicts = Counter(_background_of(plane == high, has_zero=low == 0) for plane in probes)
    verdict = "low" if is_stated else verdicts.most_common(1)[0][0]
    if verdict is None:
        return None
    if verdict == "outlines":
        raise OutlinesOnly(
            f"{labels.name} is a mask of only the outlines of objects. Fill them (in Fiji: Process > Binary > Fill "
            "Holes), or if the objects are hollow, give each an id of its own."
        )
    background, value = (low, high) if verdict == "low" else (high, low)
    objects = Labels(
        labels.stored, labels.source.model_copy(update={"components": True, "background": background or None})
    )
    if not background:
        has_several = any(objects.read(box, sample).max() > 1 for sample, box in _occupied_blocks(objects))
        return SplitMask(objects, "a binary mask") if has_several else None
    kind = "an inverted binary mask" if value == 0 else "a mask of two values"
    if Phase.of(probes[0] == background).width <= _MAX_LINE_WIDTH:
        kind = "a mask of outlines, in which every enclosed area counts"
    return SplitMask(objects, f"{kind}, with objects of {value} on a background of {background}")


def warn_if_intensities(labels: Labels, monitor: Monitor) -> None:
    """Judge by the middle of the first sample, in which ids should mostly be those of their neighbours."""
    values = labels.read(Box.around(labels.box.centre, with_z((256, 256), len(labels.shape), 1)) & labels.box)
    is_grey = (values != 0) & (values != 255)
    if values.max() == 255 and is_grey.mean() < 0.4 and _changes_often(values, is_grey):
        monitor.notice(
            f"{labels.name} looks like a mask with soft edges, in which each grey would count as an object. "
            "Threshold it, and resize masks without interpolation."
        )
    elif _changes_often(values, values > 0):
        monitor.notice(
            f"{labels.name} looks like an image and not like labels: its values change from pixel to pixel. "
            "Check that the raw and the labels have not changed places."
        )


def _changes_often(values: np.ndarray, where: np.ndarray) -> bool:
    changes = (values[..., :-1] != values[..., 1:])[where[..., :-1] & where[..., 1:]]
    return bool(len(changes) >= _MIN_PAIRS and np.mean(changes) > _MAX_CHANGE_RATE)


def _occupied_blocks(labels: Labels) -> list[tuple[int, Box]]:
    grid = default_chunks(len(labels.shape))
    parts = PlacedLabels(labels, labels).occupied()
    return sorted({(s, cell & labels.box) for samples, box in parts for s in samples for cell in box.cells(grid)})


def _two_values(labels: Labels) -> tuple[int, int, list[np.ndarray]] | None:
    """The lower and the higher value, and some planes (y, x) that have both; None if there are more, or fewer."""
    seen: set[float] = set()
    mixed: dict[tuple[int, ...], tuple[int, Box]] = {}
    for sample, box in _occupied_blocks(labels):
        values = labels.read(box, sample)
        low, high = values.min().item(), values.max().item()
        seen |= {low, high}
        if len(seen) > 2 or ((values != low) & (values != high)).any():
            return None
        is_mixed = values.min((-2, -1)) != values.max((-2, -1))
        if is_mixed.any():
            planes = np.flatnonzero(is_mixed) + box.start[0]
            centre = with_z(box.centre[-2:], len(box.shape), int(planes[len(planes) // 2]))
            probe = Box.around(centre, with_z((_PROBE_SIDE,) * 2, len(box.shape), 1)).moved_into(labels.box)
            mixed[sample, *np.floor_divide(box.start, probe.shape)] = sample, probe & labels.box
    # Negative ids, and the largest, mean "unlabelled".
    if not mixed or not all(0 <= value < 2**63 and float(value).is_integer() for value in seen):
        return None
    places = list(mixed.values())
    chosen = places[:: -(-len(places) // _MAX_PROBES)]
    return int(min(seen)), int(max(seen)), [labels.read(box, s).reshape(box.shape[-2:]) for s, box in chosen]


def _background_of(is_high: np.ndarray, *, has_zero: bool) -> Literal["low", "high", "outlines"] | None:
    """Which of a plane's two values is its background; None for two objects that fill it.

    A background is one piece that runs along the border, or a net of thin lines between cells.
    """
    low, high = Phase.of(~is_high), Phase.of(is_high)
    lines, other = (low, high) if low.width < high.width else (high, low)
    if lines.width <= _MAX_LINE_WIDTH and other.enclosed >= lines.area / 2:
        if other.border_share <= 0.5 and other.pieces > 2 * lines.networks:
            return "low" if lines is low else "high"
        if other.pieces > lines.networks / 2 and (other.pieces > 2 or other.border_share > 0.9):
            return "outlines"
    if has_zero:
        is_inverted = high.border_share > low.border_share and (
            high.border_share > 0.9 or low.pieces >= 3 * high.pieces
        )
        return "high" if is_inverted else "low"
    if low.pieces + high.pieces == 2 and max(low.border_share, high.border_share) < 0.9:
        return None
    return "high" if high.border_share > low.border_share else "low"
