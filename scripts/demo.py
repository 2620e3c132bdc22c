"""Train on a simulated sample: in napari, or without a display on its own, leaving a picture of the result."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from dev import ROOT, has_display
from PIL import Image
from scipy import ndimage

import affseg
from affseg.pipelines.messages import describe_scores
from affseg.simulation import SAMPLES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", choices=SAMPLES, default="epithelium")
    parser.add_argument("--headless", action="store_true", help="open no window, even if there is a display")
    parser.add_argument("--seconds", type=float, default=20, help="how long to train without a window")
    parser.add_argument("--out", type=Path, default=ROOT / "demo-output", help="the folder for the picture")
    options = parser.parse_args()
    if has_display() and not options.headless:
        train_in_window(options.sample)
    else:
        train_headless(options.sample, options.seconds, options.out)


def train_in_window(sample: str) -> None:
    from affseg.gui.launch import open_window, run_window

    _viewer, panel = open_window(sample=sample)
    # The panel reads new layers after a moment's delay, and Train is disabled until it has.
    panel.ui.layers.settle()
    panel.ui.training.train.click()
    run_window()


def train_headless(sample: str, seconds: float, folder: Path) -> None:
    print(f"Training on the simulated {sample} for {seconds:g} seconds, without a window.", flush=True)
    seen, unseen = SAMPLES[sample](), SAMPLES[sample](seed=1)
    voxel_size = seen.frame.voxel_size
    with tempfile.TemporaryDirectory() as project:
        model = affseg.train(project, seen.raw, seen.labels, seconds=seconds, voxel_size=voxel_size)
    outputs = affseg.predict(model, unseen.raw, voxel_size=voxel_size).read()
    objects = affseg.segment(model, unseen.raw, voxel_size=voxel_size).read()
    print(f"On a second simulated image: {describe_scores(affseg.evaluate(objects, unseen.labels))}.")
    affinity = outputs[: unseen.raw.ndim][-2:].min(axis=0)
    path = folder / f"{sample}.png"
    folder.mkdir(parents=True, exist_ok=True)
    Image.fromarray(side_by_side(*map(middle_plane, (unseen.raw, affinity, objects)))).save(path)
    print(f"The raw image, the affinities and the objects are pictured in {path}")


def middle_plane(array: np.ndarray) -> np.ndarray:
    return array if array.ndim == 2 else array[len(array) // 2]


def side_by_side(raw: np.ndarray, affinity: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Uint8 (y, 3 x, RGB), from three planes (y, x)."""
    grey, edges = (np.dstack([plane] * 3) for plane in (np.clip(raw / np.percentile(raw, 99.8), 0, 1), affinity))
    colours = np.random.default_rng(0).uniform(0.2, 1, (int(objects.max()) + 1, 3))[objects]
    inside = (objects > 0) & (ndimage.maximum_filter(objects, 2) == ndimage.minimum_filter(objects, 2))
    overlay = np.where(inside[..., None], 0.4 * grey + 0.6 * colours, grey)
    return (255 * np.hstack([grey, edges, overlay])).astype(np.uint8)


if __name__ == "__main__":
    main()
