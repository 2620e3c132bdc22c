"""How well a click or a box outlines an object, with our own network alone and with SAM.

    python benchmarks/outline.py DATA [--only NAME ...] [--sam FOLDER] [--split val] [--objects N] [--pictures N]

DATA holds zarr stores as for accuracy.py. Objects are drawn at random from evenly spaced pictures, and each is outlined
by itself, with no model and no labelled neighbour. A click lies anywhere in the inner half of the object's depth. Each
side of a box is up to 10% loose. In a volume, both lie in a random plane that has at least half the largest section.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from machine import describe_machine
from scipy import ndimage

import affseg
from affseg.geometry import Box
from affseg.inference.outline import Outline, Outliner, Prompt
from affseg.ops.connecting import depth_of
from affseg.ops.labels import bounding_boxes, box_around
from affseg.store.image import Image
from affseg.store.opening import as_labels

SETS = ("ecoli_phase", "glioma_he", "cornea_endothelium", "mito_sbem", "nuclei_u2os_3t3", "usiigaci_phase")
MIN_VOXELS = 20
LOOSENESS = 0.1
CORRECTIONS = 2


@dataclass(frozen=True)
class Case:
    sample: int
    truth: Outline
    click: Prompt
    box: Prompt
    diameter: float  #: of the picture's median object


def draw_cases(image: Image, split: Path, objects: int, pictures: int) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    labels = as_labels(split / "labels", like=image)
    samples = np.unique(np.linspace(0, image.samples - 1, pictures).astype(int)).tolist()
    for sample in samples:
        ids = labels.read(sample=sample)
        truths = [Outline(box, ids[box.slices] == label) for label, box in bounding_boxes(ids)]
        truths = [truth for truth in truths if truth.mask.sum() >= MIN_VOXELS]
        diameter = 2 * np.sqrt(np.median([truth.mask.sum((-2, -1)).max() for truth in truths]) / np.pi)
        for number in rng.permutation(len(truths))[: objects // len(samples)]:
            yield Case(sample, truths[number], *draw_prompts(rng, truths[number]), diameter)


def draw_prompts(rng: np.random.Generator, truth: Outline) -> tuple[Prompt, Prompt]:
    mask, plane = truth.mask, []
    if mask.ndim == 3:
        areas = mask.sum((1, 2))
        z = rng.choice(np.flatnonzero(areas >= areas.max() / 2))
        mask, plane = mask[z], [truth.box.start[0] + int(z)]
    flat = Box.at(truth.box.start[-2:], mask.shape)
    depth = depth_of(mask, (1, 1))
    click = rng.choice(np.argwhere(depth >= depth.max() / 2)) + flat.start
    tight = box_around(mask, flat)
    before, after = (rng.uniform(0, LOOSENESS, (2, 2)) * tight.shape).round().astype(int)
    box = Box.at([*plane, *(tight.start - before)], [*[1] * len(plane), *(tight.shape + before + after)])
    return Prompt(inside=((*plane, *click.tolist()),)), Prompt(box=box)


def side_by_side(one: Outline, other: Outline) -> tuple[Box, np.ndarray]:
    """A box that holds both, and their masks in it, (2, *space)."""
    box = one.box | other.box
    masks = np.zeros((2, *box.shape), bool)
    for mask, outline in zip(masks, (one, other), strict=True):
        mask[outline.box.within(box)] = outline.mask
    return box, masks


def iou(one: Outline, other: Outline) -> float:
    masks = side_by_side(one, other)[1]
    return masks.all(0).sum() / masks.any(0).sum()


def corrected(prompt: Prompt, found: Outline, truth: Outline) -> Prompt:
    """`prompt` with one more click, in the middle of the thickest error."""
    box, (ours, true) = side_by_side(found, truth)
    errors = np.array([ndimage.distance_transform_edt(np.pad(error, 1)) for error in (true & ~ours, ours & ~true)])
    is_extra, *place = np.unravel_index(errors.argmax(), errors.shape)
    voxel = tuple((np.array(place) - 1 + box.start).tolist())
    if not errors.any():
        return prompt
    if is_extra:
        return replace(prompt, outside=(*prompt.outside, voxel))
    return replace(prompt, inside=(*prompt.inside, voxel))


def measure(outliner: Outliner, image: Image, case: Case, options: argparse.Namespace) -> tuple[list, list]:
    """The IoU and the seconds of a box, a click, and with `--corrections` the click and more after it."""
    diameter = case.diameter if options.known_size else None
    outliner.prepare(image, case.sample, case.box.place, diameter)
    scores, seconds = [], []

    def timed(prompt: Prompt) -> Outline:
        began = time.perf_counter()
        found = outliner.outline(image, case.sample, prompt, diameter=diameter)
        seconds.append(time.perf_counter() - began)
        return found

    scores.append(iou(timed(case.box), case.truth))
    prompt, found = case.click, timed(case.click)
    scores.append(iou(found, case.truth))
    if options.corrections:
        for _ in range(CORRECTIONS):
            prompt = corrected(prompt, found, case.truth)
            found = timed(prompt)
        scores.append(iou(found, case.truth))
    return scores, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", default=SETS, metavar="NAME")
    parser.add_argument("--sam", type=Path, metavar="FOLDER", help="of SAM's weights (default: without it)")
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--objects", type=int, default=36, help="at most, for each data set")
    parser.add_argument("--pictures", type=int, default=2)
    parser.add_argument("--known-size", action="store_true", help="give the diameter of the picture's median object")
    parser.add_argument("--corrections", action="store_true", help=f"also score a click and {CORRECTIONS} more")
    options = parser.parse_args()
    outliner = Outliner(options.sam, "cpu")
    columns = ["Box", "Click", *[f"{CORRECTIONS + 1} clicks"] * options.corrections]
    print(f"{describe_machine()}. Mean IoU on {options.split}, {'with' if outliner.load_sam() else 'without'} SAM.\n")
    print("| Data | Objects |", " | ".join(columns), "|")
    print("|---" * (len(columns) + 2) + "|")
    means, times = [], []
    for name in options.only:
        split = options.data / f"{name}.zarr" / options.split
        image = affseg.open_image(split / "raw")
        cases = draw_cases(image, split, options.objects, options.pictures)
        scores, seconds = zip(*(measure(outliner, image, case, options) for case in cases), strict=True)
        means.append(np.mean(scores, axis=0))
        times += seconds
        print(f"| `{name}` | {len(scores)} |", " | ".join(f"{mean:.2f}" for mean in means[-1]), "|", flush=True)
    print("| mean | |", " | ".join(f"{mean:.3f}" for mean in np.mean(means, axis=0)), "|\n")
    for kind, each in zip(("box", "click"), np.transpose(times), strict=False):
        median, high = np.percentile(each, (50, 95))
        print(
            f"A {kind} takes {median:.3f} s (median), {high:.3f} s (95th percentile), and {each.max():.3f} s at most."
        )


if __name__ == "__main__":
    main()
