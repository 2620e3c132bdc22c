"""The work of the jobs that take data into a project. None needs torch."""

import contextlib
from pathlib import Path

from affseg.annotation.file_matching import Match
from affseg.annotation.label_kinds import can_split
from affseg.annotation.painting import Painting, create_painting
from affseg.annotation.pair import Pair
from affseg.annotation.survey import block_grid
from affseg.errors import InputError
from affseg.pipelines.open_pairs import open_match
from affseg.progress import Monitor
from affseg.session.events import MaskFound, PairsOpened
from affseg.store.browsing import pair_folders
from affseg.store.image import Image, ImageSpec, Labels
from affseg.store.project import Project, unused_path


def look_for_mask(labels: Labels | None, monitor: Monitor) -> None:
    # Labels that cannot be read are reported by their check.
    with contextlib.suppress(InputError):
        if labels and can_split(labels):
            monitor.report(MaskFound(labels))


def open_folders(raw: Path, labels: Path, options: ImageSpec, sparse: bool, monitor: Monitor) -> None:
    if raw.resolve() == labels.resolve():
        raise InputError("Those are the same folder. Give the labels a folder of their own.")
    pairing = pair_folders(raw, labels)
    if not pairing.pairs:
        raise InputError(f"No picture in {raw} has the name of one in {labels}. Name labels as their image.")
    pairs: list[Pair] = []
    for paths in pairing.pairs.items():
        monitor.check()
        pairs.append(open_match(Match(*paths), options, monitor, sparse=sparse))
    monitor.report(PairsOpened(tuple(pairs)))
    monitor.notice(f"Added {len(pairs)} image(s). {pairing.describe_unpaired()}".strip())


def new_painting(project: Project, raw: Image, start: Pair | None, monitor: Monitor) -> Painting:
    # A blank layer says nothing, and least of all that the whole image is background.
    first = start if start and _has_objects(start) else None
    return create_painting(unused_path(project.annotations, "image", ".zarr"), raw, first, monitor)


def _has_objects(pair: Pair) -> bool:
    cells = pair.labelled_cells(block_grid(len(pair.raw.shape)))
    return any(pair.read_codes(cell & pair.region, sample).max() > 0 for sample, cell in cells)
