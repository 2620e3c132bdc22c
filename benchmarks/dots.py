"""Counting by dots: the total count and the F1 after training on a few dotted pictures, with default settings.

    python benchmarks/dots.py DATA [--only NAME ...] [--split test] [--seconds 30 | --steps N] [--seed 0]

DATA holds zarr stores of pictures, each with `train`, `val` and `test`, and in those `raw` and `labels`. Training has
a dot at the centre of each object in the first, the middle and the last picture of `train`. A peak is right if it is
the only one on an object. `spots2d` and `spots3d` are simulated: training has one image, the score is that of four
others, and a peak is right if it is matched to a spot within two voxels.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from machine import describe_machine
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from skimage.measure import regionprops_table

import affseg
from affseg import simulation

SPOT_SHAPES = {"spots2d": (256, 256), "spots3d": (24, 128, 128)}
SPOT_SEEDS = {"val": range(1, 5), "test": range(5, 9)}
SPOT_TOLERANCE = 2.0


def centres_of(labels: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(regionprops_table(labels, properties=["centroid"])).set_axis(["y", "x"], axis=1)


def train_on_pictures(store: Path, project: Path, **options):
    labels = affseg.open_labels(store / "train/labels")
    samples = (0, labels.samples // 2, labels.samples - 1)
    dots = pd.concat(centres_of(labels.read(sample=n)).assign(sample=n) for n in samples)
    return affseg.train(project, store / "train/raw", dots=dots, **options), len(dots)


def score_on_pictures(model, split: Path) -> tuple[int, int, int]:
    """The numbers of objects, of peaks, and of objects that have a peak."""
    peaks, labels = affseg.count(model, split / "raw"), affseg.open_labels(split / "labels")
    objects = found = 0
    for sample in range(labels.samples):
        ids, here = labels.read(sample=sample), peaks[peaks["sample"] == sample]
        objects += np.count_nonzero(np.unique(ids))
        found += np.count_nonzero(np.unique(ids[here["y"], here["x"]]))
    return objects, len(peaks), found


def train_on_spots(name: str, project: Path, **options):
    specimen = simulation.spots(SPOT_SHAPES[name], seed=0)
    reading = {"axes": "zyx"[-specimen.raw.ndim :], "voxel_size": specimen.frame.voxel_size}
    return affseg.train(project, specimen.raw, dots=specimen.dots, **reading, **options), len(specimen.dots)


def score_on_spots(model, name: str, split: str) -> tuple[int, int, int]:
    """The numbers of spots, of peaks, and of spots that are matched with a peak."""
    totals = []
    for seed in SPOT_SEEDS[split]:
        specimen = simulation.spots(SPOT_SHAPES[name], seed=seed)
        reading = {"axes": "zyx"[-specimen.raw.ndim :], "voxel_size": specimen.frame.voxel_size}
        peaks = affseg.count(model, specimen.raw, **reading)
        is_near = cdist(specimen.dots, peaks) <= SPOT_TOLERANCE
        totals.append((len(specimen.dots), len(peaks), is_near[linear_sum_assignment(is_near, maximize=True)].sum()))
    return tuple(np.sum(totals, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", default=["dsb2018", "glioma_he", "cho_dic", "spots3d"], metavar="NAME")
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--steps", type=int, help="train for so many steps instead")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep the projects in this folder")
    args = parser.parse_args()
    options = {"seed": args.seed} | ({"steps": args.steps} if args.steps else {"seconds": args.seconds})
    print(f"{describe_machine()}. {options}, on {args.split}.\n")
    print("| Data | Dots | Steps | Objects | Counted | Error | F1 |\n" + "|---" * 7 + "|")
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            project = (args.out or Path(folder)) / name
            if name in SPOT_SHAPES:
                model, dots = train_on_spots(name, project, **options)
                objects, peaks, found = score_on_spots(model, name, args.split)
            else:
                model, dots = train_on_pictures(args.data / f"{name}.zarr", project, **options)
                objects, peaks, found = score_on_pictures(model, args.data / f"{name}.zarr" / args.split)
        figures = f"{objects} | {peaks} | {peaks / objects - 1:+.1%} | {2 * found / (objects + peaks):.3f}"
        print(f"| {name} | {dots} | {model.info.step} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
