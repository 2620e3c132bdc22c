"""Pairing images with their labels and masks by name, for globs, plates and files of several scenes."""

from dataclasses import dataclass
from typing import Any

from affseg.errors import InputError
from affseg.progress import Monitor
from affseg.store.formats.dispatch import separate_images
from affseg.store.paths import expand_glob, listing, pair_by_name
from affseg.store.unfinished import batch_notes


@dataclass(frozen=True)
class Match:
    """Paths or arrays that belong together. Only the match of a glob has a `name`."""

    image: Any
    labels: Any = None
    mask: Any = None
    name: str | None = None
    #: Only this one of the image's samples.
    sample: int | None = None


def match_images(images: Any, labels: Any, masks: Any, monitor: Monitor) -> list[Match]:
    """One image with its labels and mask; or each match of a glob with the labels and mask of its name.

    Images without labels, and labels without an image, are reported and left out. One mask may serve them all.
    """
    named, named_labels, named_masks = map(separate_images, (images, labels, masks))
    if named is None and named_labels is None and named_masks is None:
        return [Match(images, labels, masks)]
    if named and labels is not None and named_labels is None and not expand_glob(images):
        first = next(iter(named.values()))
        raise InputError(f"{images} contains several images. Name one, such as {first}, or give labels for each.")
    if named is None or (labels is not None and named_labels is None):
        raise InputError("Some of the paths are patterns and some are not. Give one for the images and their labels.")
    for note in batch_notes([*named.values(), *named_labels.values()] if named_labels else ()):
        monitor.notice(note)
    # Where labels lie beside their images, as Cellpose keeps them, "*.tif" matches both.
    label_paths = {*(named_labels or {}).values(), *(named_masks or {}).values()}
    named = {name: path for name, path in named.items() if path not in label_paths} or named
    labels_of = _labels_by_name(named, named_labels, monitor) if named_labels else dict.fromkeys(named)
    mask_of = masks_by_name(list(labels_of), named_masks) if named_masks else dict.fromkeys(labels_of, masks)
    return [Match(named[name], partner, mask_of[name], name) for name, partner in labels_of.items()]


def _labels_by_name(images: dict[str, str], labels: dict[str, str], monitor: Monitor) -> dict[str, Any]:
    pairing = pair_by_name(list(images), list(labels))
    if not pairing.pairs:
        raise InputError(
            f"None of the images ({listing(list(images), 3)}) has the name of any labels ({listing(list(labels), 3)}). "
            "Name the labels as their image is named; an ending such as _labels or _masks may follow."
        )
    if pairing.lone_raw:
        monitor.notice(f"Left out, for lack of labels: {listing([images[name] for name in pairing.lone_raw])}")
    if pairing.lone_labels:
        monitor.notice(f"Left out, for lack of an image: {listing([labels[name] for name in pairing.lone_labels])}")
    return {name: labels[partner] for name, partner in pairing.pairs.items()}


def masks_by_name(images: list[str], masks: dict[str, str]) -> dict[str, Any]:
    pairing = pair_by_name(images, list(masks))
    if pairing.lone_raw:
        raise InputError(f"There is no mask for {listing(pairing.lone_raw)}. Give a mask for each image or for none.")
    return {name: masks[partner] for name, partner in pairing.pairs.items()}
