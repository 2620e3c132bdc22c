"""Make the general model from a folder of labelled data and from simulated pictures. See docs/general-model.md.

    python scripts/train_general.py DATA WORK [--rounds N]

DATA holds the stores of `SETS`, of which only `train` is read. Training goes in rounds, each on fresh tiles and with a
checkpoint in WORK, so the same command resumes after an interruption. The model is WORK/general.safetensors.
"""

import argparse
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import zarr
from skimage import measure, segmentation
from torch.nn import functional

from affseg.annotation.pair import Pair
from affseg.annotation.survey import BlockKey
from affseg.geometry import Box, Shape
from affseg.inference.normalise import NormalisedImage
from affseg.network.model import ModelInfo
from affseg.ops.augmentations import gamma
from affseg.ops.codes import HIDDEN
from affseg.ops.contrast import Contrast
from affseg.progress import NO_MONITOR
from affseg.settings.choices import apply
from affseg.settings.fine_tuning import GENERAL_NETWORK
from affseg.settings.schema import Settings, TypicalObject
from affseg.simulation.imaging import log_uniform
from affseg.simulation.modalities import random_picture
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image, as_labels
from affseg.training.checkpoints import Checkpoint, EarlyStopping, last_checkpoint, write_checkpoint
from affseg.training.sampler import BlockCache, Sampler
from affseg.training.trainer import Trainer

#: The data sets whose licences allow it, with their percentages of the early and the late tiles. The rest is simulated.
SETS = {
    "dsb2018": (6, 6),
    "dsb2018_mixed": (3, 2.5),
    "bbbc039_coarse": (3.5, 2.5),
    "dsb2018_colour": (6.5, 7.5),
    "tnbc_he": (6.5, 7.5),
    "neuroblastoma_fluo": (7, 9.5),
    "usiigaci_phase": (8, 10.5),
    "cho_dic": (2, 4),
    "red_cells_dic": (2.5, 4),
    "worms_brightfield": (3.5, 5),
    "axons_sem": (5, 9),
    "snemi3d": (3, 2.5),
    "fibsem_medulla": (1, 0.5),
    "chloroplasts_em3d": (1, 0.5),
    "embryo_nuclei3d": (1, 1),
    "gonuclear3d": (0.5, 0.5),
}
#: The share of the rounds that are early, and of the early and the late tiles that lie anywhere, not at an object.
EARLY_SHARE, ANYWHERE_SHARES = 0.4, (0.15, 0.35)
#: Their objects fill the picture, so the thin gaps in their labels are closed.
TISSUES = ("snemi3d", "fibsem_medulla")
#: Of a volume, every such plane is used.
PLANE_STEP = 3

DIAMETER, DIAMETER_SPREAD, DIAMETER_RANGE = 26.0, 0.42, (9, 72)
TILE, TILES_PER_ROUND, STEPS_PER_ROUND = 176, 800, 1000
#: The last share of the rounds has larger patches, whose middle is as far from any padding as that of a picture.
LARGE_PATCH, LARGE_PATCH_SHARE = (128, 128), 0.15
#: Objects may be darker or brighter than the background.
CONTRAST = Contrast(background=0.3, noise=0.02)

AREA = np.pi * DIAMETER**2 / 4
SETTINGS = apply(
    Settings(network=GENERAL_NETWORK, typical=TypicalObject(size=AREA, area=AREA)),
    {
        "targets.contact_weight": 3,
        "augment.zoom_strength": 0.15,
        "training.patch": (96, 96),
        "training.batch": 8,
        "training.learning_rate": 0.004,
        "training.weight_decay": 0.04,
        "segment.threshold": 0.37,
        "segment.foreground": 0.55,
        "segment.certainty": 0.85,
        "segment.min_size": 25,
    },
)


@dataclass(frozen=True)
class Picture:
    raw: np.ndarray  #: float32 (channels, y, x), scaled as the network reads it
    labels: np.ndarray  #: int32 (y, x)
    centres: np.ndarray  #: (objects, 2)
    diameter: float


def read_pictures(store: Path) -> list[Picture]:
    """The pictures and planes of a store's `train` split that have objects."""
    split = zarr.open_group(store / "train", mode="r")
    folders = [store / "train"] if "raw" in split else [store / "train" / name for name in sorted(split)]
    pictures = []
    for folder in folders:
        image = as_image(folder / "raw")
        labels = as_labels(folder / "labels", like=image)
        scaled = NormalisedImage(image, SETTINGS.data.percentiles, [CONTRAST] * image.channels)
        for sample in range(image.samples):
            raw, ids = scaled.read(image.box, sample)[0], labels.read(image.box, sample).reshape(image.shape)
            planes = [(raw, ids)] if ids.ndim == 2 else [(raw[:, z], ids[z]) for z in range(0, len(ids), PLANE_STEP)]
            for plane, plane_ids in planes:
                if ids.ndim == 3:
                    filled = segmentation.expand_labels(plane_ids, 3) if store.stem in TISSUES else plane_ids
                    pictures.append(_picture(plane, measure.label(filled)))
                else:
                    pictures.append(_picture(plane, plane_ids))
    return [picture for picture in pictures if len(picture.centres)]


def _picture(raw: np.ndarray, labels: np.ndarray) -> Picture:
    labels = labels.astype(np.int32)
    boxes = measure.regionprops(labels)
    centres = np.array([np.add(box.bbox[:2], box.bbox[2:]) / 2 for box in boxes])
    areas = np.array([box.area for box in boxes] or [1])
    # Slivers are many in sections of tissue, and say little about its scale.
    area = np.median(areas[areas >= 0.05 * areas.mean()])
    return Picture(raw, labels, centres, float(2 * np.sqrt(area / np.pi)))


def real_tile(
    rng: np.random.Generator, pictures: list[Picture], diameter: float, anywhere: float
) -> tuple[np.ndarray, np.ndarray]:
    """Raw (channels, y, x) and labels (y, x), zoomed towards objects of `diameter`. Beyond the picture is hidden."""
    chances = np.sqrt([len(picture.centres) for picture in pictures])
    picture = pictures[rng.choice(len(pictures), p=chances / chances.sum())]
    zoom = np.clip(diameter / picture.diameter, 0.25, 2.5) * np.exp(rng.normal(0, 0.08, 2))
    centre = rng.choice(picture.centres) + rng.normal(0, TILE / 8, 2) / zoom
    if rng.random() < anywhere:
        centre = rng.uniform(0, picture.labels.shape)
    whole = Box.of_shape(picture.labels.shape)
    box = Box.around(centre, np.ceil(TILE / zoom).astype(int).tolist()).moved_into(whole) & whole
    size = np.minimum(np.multiply(box.shape, zoom).round().astype(int), TILE).tolist()
    raw, labels = torch.tensor(picture.raw[None, :, *box.slices]), torch.tensor(picture.labels[box.slices])
    raw = functional.interpolate(raw, size, mode="bilinear", antialias=True)[0]
    labels = functional.interpolate(labels[None, None].float(), size, mode="nearest-exact")[0, 0].int()
    padding = [((TILE - n) // 2, (TILE - n + 1) // 2) for n in size]
    return np.pad(raw, [(0, 0), *padding], "symmetric"), np.pad(labels, padding, constant_values=HIDDEN)


def in_three_channels(rng: np.random.Generator, raw: np.ndarray) -> np.ndarray:
    """`raw`, (1 to 3, y, x), as any of the arrangements of channels in which a user might have it."""
    if len(raw) > 1 and rng.random() < 0.2:
        raw = np.tensordot(rng.dirichlet([4] * len(raw)), raw, 1)[None]
    if len(raw) == 3:
        raw = rng.permutation(raw) if rng.random() < 0.1 else raw
        return 1 - raw if rng.random() < 0.05 else raw
    if len(raw) == 1 and rng.random() < 0.88:
        return np.repeat(1 - raw if rng.random() < 0.15 else raw, 3, axis=0)
    empty = rng.choice([0, CONTRAST.background]) + rng.normal(0, log_uniform(rng, 0.002, 0.05), raw[:1].shape)
    if len(raw) == 1:
        raw = np.concatenate([raw, empty])
    if rng.random() < 0.3:
        return rng.permutation(np.concatenate([raw, empty]))
    return np.concatenate([rng.permutation(raw), raw.mean(0, keepdims=True)])


def make_tiles(data: dict[str, list[Picture]], seed: int, count: int, phase: int) -> tuple[np.ndarray, np.ndarray]:
    """Raw (tiles, 3, y, x) and labels (tiles, y, x). `phase` is 0 for early rounds and 1 for late ones."""
    rng = np.random.default_rng(seed)
    raws, labels = np.empty((count, 3, TILE, TILE), np.float32), np.empty((count, TILE, TILE), np.int32)
    percentages = [both[phase] for both in SETS.values()]
    shares = np.array([*percentages, 100 - sum(percentages)]) / 100
    for number, name in enumerate(rng.choice([*SETS, "simulated"], count, p=shares)):
        diameter = float(np.clip(DIAMETER * rng.lognormal(0, DIAMETER_SPREAD), *DIAMETER_RANGE))
        if name == "simulated":
            raw, labels[number] = random_picture(rng, (TILE, TILE), diameter)
        else:
            raw, labels[number] = real_tile(rng, data[name], diameter, ANYWHERE_SHARES[phase])
        raw = gamma(torch.from_numpy(raw), torch.tensor(rng.lognormal(0, 0.2))).float().numpy()
        if rng.random() < 0.25:
            # As when something else in the picture is far brighter or darker than the objects.
            gain = log_uniform(rng, 0.25, 1)
            raw = gain * raw + (1 - gain) * rng.choice([0, rng.random()])
        raws[number] = in_three_channels(rng, raw)
    return raws, labels


class _AlreadyScaled(NormalisedImage):
    """Tiles keep the scale of the pictures that they were cut from, so that an empty one stays empty."""

    def read(self, box: Box, sample: int) -> tuple[np.ndarray, np.ndarray]:
        return self.image.read(box, sample), np.ones(box.shape, bool)


class TileSampler(Sampler):
    """Draws every tile equally often, with or without objects."""

    def __init__(self, raws: np.ndarray, labels: np.ndarray) -> None:
        image = as_image(raws, ImageSpec(axes="scyx"))
        self.cache = BlockCache([Pair(image, as_labels(labels, ImageSpec(axes="syx")))], SETTINGS.data.percentiles)
        self.cache.raws = [_AlreadyScaled(image, SETTINGS.data.percentiles)]
        self._changes = 0

    def choose(self, rng: np.random.Generator, patch: Shape, crop: Shape) -> BlockKey:
        box = Box.at([int(rng.integers(TILE - side + 1)) for side in patch], patch)
        sample = int(rng.integers(self.cache.pairs[0].raw.samples))
        return 0, sample, box.grow([(outer - inner) // 2 for outer, inner in zip(crop, patch, strict=True)])


def train(data_folder: Path, work: Path, rounds: int) -> None:
    data = {name: read_pictures(data_folder / f"{name}.zarr") for name in SETS}
    work.mkdir(parents=True, exist_ok=True)
    checkpoint = last_checkpoint(work, NO_MONITOR)
    for number in range(checkpoint.info.step // STEPS_PER_ROUND if checkpoint else 0, rounds):
        began, settings = time.monotonic(), SETTINGS
        if number >= (1 - LARGE_PATCH_SHARE) * rounds:
            settings = apply(settings, {"training.patch": LARGE_PATCH, "training.batch": 6})
        info = ModelInfo(settings=settings, channels=3, voxel_size=(1, 1), contrast=(CONTRAST,) * 3, diameter=DIAMETER)
        sampler = TileSampler(*make_tiles(data, number, TILES_PER_ROUND, phase=int(number >= EARLY_SHARE * rounds)))
        trainer = Trainer(info, sampler, torch.device("cpu"), NO_MONITOR)
        if checkpoint:
            trainer.restore(checkpoint.tensors, checkpoint.info.step)
        steps = range(trainer.steps, trainer.steps + STEPS_PER_ROUND)
        # As under a time limit, the rate falls to nothing over the second half.
        losses = [float(trainer.step(step / (rounds * STEPS_PER_ROUND), is_timed=True)) for step in steps]
        trainer.close()
        model = trainer.freeze()
        seconds = time.monotonic() - began + (checkpoint.seconds if checkpoint else 0)
        checkpoint = Checkpoint(model.info, seconds, EarlyStopping(), trainer.state())
        write_checkpoint(work, checkpoint)
        model.save(work / "general.safetensors")
        print(f"Round {number + 1} of {rounds}: loss {np.mean(losses):.4f} after {seconds / 60:.1f} min", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--rounds", type=int, default=20, help=f"of {STEPS_PER_ROUND} steps each")
    arguments = parser.parse_args()
    train(arguments.data, arguments.work, arguments.rounds)
