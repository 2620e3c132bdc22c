"""Make the outlining network from the general model, with simulated clicks and boxes. See docs/outlining.md.

    python scripts/train_outliner.py DATA WORK [--steps N] [--minutes N]

DATA is as for train_general.py, and only `train` is read. The same command resumes from the checkpoint in WORK.
The network is WORK/outliner.safetensors.
"""

import argparse
import pickle
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from skimage import measure, segmentation
from torch import Tensor
from torch.nn import functional
from train_general import CONTRAST, SETTINGS, TISSUES, in_three_channels, read_pictures

from affseg.inference.general import load_general
from affseg.inference.normalise import NormalisedImage
from affseg.network import unet
from affseg.network.devices import CPU, on_device
from affseg.network.model import Model, ModelInfo
from affseg.ops.augmentations import gamma
from affseg.ops.prompts import INPUT_CHANNELS, PlanePrompt, network_input
from affseg.simulation.imaging import log_uniform
from affseg.simulation.modalities import random_picture
from affseg.store.opening import as_image, as_labels
from affseg.training.optimisers import learning_rate, make_optimiser

#: The percentage of the examples that each source gives. The licences are those of the general model's data.
SHARES = {
    "dsb2018": 4,
    "dsb2018_mixed": 2,
    "bbbc039_coarse": 2,
    "dsb2018_colour": 6,
    "tnbc_he": 6,
    "neuroblastoma_fluo": 7,
    "usiigaci_phase": 13,
    "cho_dic": 2,
    "red_cells_dic": 2,
    "worms_brightfield": 4,
    "axons_sem": 5,
    "snemi3d": 5,
    "fibsem_medulla": 3,
    "chloroplasts_em3d": 3,
    "embryo_nuclei3d": 5,
    "gonuclear3d": 1,
    "simulated": 30,
}
#: Volumes that are also cut from the side, at every such row.
SIDE_VIEWS, SIDE_STEP = ("snemi3d", "fibsem_medulla", "embryo_nuclei3d", "gonuclear3d"), 16
SIMULATED_PICTURES, SIMULATED_SIDE = 1500, 128
KINDS = {"click": 0.36, "box": 0.28, "clicks": 0.12, "box and clicks": 0.05, "chord": 0.08, "previous": 0.11}
#: The sides of the windows, each with the number of them in a batch.
BATCHES = {64: 20, 96: 9, 128: 6}
#: In pixels. Pictures of larger objects are shrunk beforehand, since windows are cut without averaging.
MAX_DIAMETER = 32
MIN_AREA, MAX_AREA = 12, 5000


@dataclass(frozen=True)
class Picture:
    raw: np.ndarray  #: float16 (channels, y, x)
    labels: np.ndarray  #: uint16 (y, x)
    boxes: dict[int, tuple[slice, ...]]  #: of the objects that are large enough to be prompted


def picture_of(raw: np.ndarray, labels: np.ndarray, zoom: tuple[float, float] = (1, 1)) -> Picture:
    if zoom != (1, 1):
        size = np.multiply(labels.shape, zoom).round().astype(int).tolist()
        raw = functional.interpolate(torch.tensor(raw)[None], size, mode="bilinear", antialias=True)[0].numpy()
        labels = functional.interpolate(torch.tensor(labels)[None, None].float(), size, mode="nearest-exact")
        labels = labels[0, 0].numpy()
    labels = labels.astype(np.uint16)
    areas = np.bincount(labels.ravel())
    boxes = {n: box for n, box in enumerate(ndimage.find_objects(labels), 1) if areas[n] >= MIN_AREA}
    return Picture(raw.astype(np.float16), labels, boxes)


def side_views(store: Path) -> list[Picture]:
    """Sections along z and x of a store's volumes, with square pixels."""
    image = as_image(store / "train/raw")
    labels = as_labels(store / "train/labels", like=image)
    scaled = NormalisedImage(image, SETTINGS.data.percentiles, [CONTRAST] * image.channels)
    zoom = (image.voxel_size[0] / image.voxel_size[2], 1)
    pictures = []
    for sample in range(image.samples):
        raw, ids = scaled.read(image.box, sample)[0], labels.read(image.box, sample)
        for y in range(0, image.shape[1], SIDE_STEP):
            section = segmentation.expand_labels(ids[:, y], 3) if store.stem in TISSUES else ids[:, y]
            pictures.append(picture_of(raw[:, :, y], measure.label(section), zoom))
    return pictures


def gather_pictures(data: Path) -> dict[str, list[Picture]]:
    rng = np.random.default_rng(0)
    shape = (SIMULATED_SIDE, SIMULATED_SIDE)
    simulated = [random_picture(rng, shape, log_uniform(rng, 14, 34)) for _ in range(SIMULATED_PICTURES)]
    sources = {"simulated": [picture_of(raw, labels) for raw, labels in simulated]}
    for name in SHARES.keys() - {"simulated"}:
        store = data / f"{name}.zarr"
        sources[name] = side_views(store) if name in SIDE_VIEWS else []
        for picture in read_pictures(store):
            zoom = min(MAX_DIAMETER / picture.diameter, 1)
            sources[name].append(picture_of(picture.raw, picture.labels, (zoom, zoom)))
    return {name: [picture for picture in sources[name] if picture.boxes] for name in SHARES}


def random_click(rng: np.random.Generator, mask: np.ndarray, power: float) -> np.ndarray:
    """A position in `mask`. The higher the `power`, the likelier it is far from the edge."""
    chances = ndimage.distance_transform_cdt(np.pad(mask, 1))[1:-1, 1:-1][mask] ** power
    return rng.choice(np.argwhere(mask), p=chances / chances.sum()) + rng.random(2)


def random_object(rng: np.random.Generator, pictures: list[Picture]) -> tuple[Picture, int, np.ndarray]:
    """A picture, one of its labels, and the centres of that object's pixels. Cut objects are drawn less often."""
    while True:
        picture = pictures[rng.integers(len(pictures))]
        label = rng.choice(list(picture.boxes))
        box = picture.boxes[label]
        pixels = np.argwhere(picture.labels[box] == label) + [part.start + 0.5 for part in box]
        is_cut = any(part.start == 0 or part.stop == n for part, n in zip(box, picture.labels.shape, strict=True))
        if len(pixels) <= MAX_AREA and (not is_cut or rng.random() < 0.4):
            return picture, label, pixels


def cut_window(rng: np.random.Generator, pictures: list[Picture], kind: str) -> tuple[np.ndarray, ...]:
    """A turned and zoomed window around one object: raw (channels, y, x), the object (y, x), and what is taken."""
    picture, label, pixels = random_object(rng, pictures)
    # Upright objects at times, since boxes and the picture's edges are upright too.
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.6 else rng.integers(4) * np.pi / 2
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * [1, rng.choice([-1, 1])]
    turn = turn * rng.lognormal(0, 0.1, 2)
    turned = pixels @ turn.T
    lengths = np.ptp(turned, axis=0) + 1
    diameter = 2 * np.sqrt(len(pixels) / np.pi)
    # A box tells the object's size. A click does not, so the network must cope with any.
    spread = 0.36 if kind in ("click", "clicks", "chord") else 0.2
    zoom = min(24 * np.exp(np.clip(rng.normal(0, spread), -0.8, 0.8)) / diameter, 5)
    if kind == "box" and rng.random() < 0.3:
        zoom = min(zoom, 30 / np.sqrt(lengths.prod()))
    needed = (lengths.max() * zoom + 6) * rng.uniform(0.8, 1.15)
    side = next((side for side in BATCHES if side >= needed), max(BATCHES))
    side = max(side, 96) if rng.random() < 0.04 else side
    centre = turned.min(0) + lengths / 2
    if kind == "click" and rng.random() < 0.5:
        centre = rng.choice(turned)
    centre = centre + rng.normal(0, 3, 2) / zoom
    offsets = np.moveaxis(np.indices((side, side)) + 0.5 - side / 2, 0, -1) / zoom
    positions = (centre + offsets) @ np.linalg.inv(turn).T
    start = np.clip(positions.min((0, 1)).astype(int) - 1, 0, np.subtract(picture.labels.shape, 1))
    crop = tuple(map(slice, start, np.maximum(positions.max((0, 1)).astype(int) + 2, start + 1)))
    labels = picture.labels[crop]
    is_taken = rng.random(int(labels.max()) + 1) < rng.choice([0, 0.3, 0.9], p=[0.75, 0.15, 0.1])
    is_taken[[0, min(label, len(is_taken) - 1)]] = False
    layers = np.concatenate([picture.raw[:, *crop], [labels == label, is_taken[labels]]], dtype=np.float32)
    grid = torch.tensor((2 * (positions - start) / labels.shape - 1)[None, ..., ::-1].astype(np.float32))
    *raw, target, taken = functional.grid_sample(torch.tensor(layers)[None], grid, "bilinear", "border", False)[
        0
    ].numpy()
    is_beyond = ((positions < 0) | (positions > picture.labels.shape)).any(-1)
    return np.array(raw), target * ~is_beyond, np.maximum(taken, is_beyond)


def random_box(rng: np.random.Generator, mask: np.ndarray) -> np.ndarray:
    """The corners of a box around `mask`: exact, or as a hand would drag it."""
    pixels = np.argwhere(mask)
    corners = np.array([pixels.min(0), pixels.max(0) + 1], float)
    looseness = rng.choice([0, 0.1, 0.22], p=[0.25, 0.5, 0.25])
    slack = rng.uniform(-0.25 * looseness, looseness, (2, 2)) * np.ptp(corners, axis=0)
    return corners + slack * [[-1], [1]] + rng.normal(0, 0.3, (2, 2))


def random_prompt(rng: np.random.Generator, mask: np.ndarray, kind: str) -> tuple[PlanePrompt, np.ndarray | None]:
    """A prompt of one of the `KINDS` for the object `mask`, and its section in a previous plane, if it has one."""
    click = random_click(rng, mask, rng.choice([0.5, 2, 3]))
    if kind == "click":
        return PlanePrompt(click[None]), None
    if kind == "box":
        return PlanePrompt(box=random_box(rng, mask)), None
    if kind == "chord":
        # What a side view knows: where the object cuts one row or column.
        axis = rng.integers(2)
        line = np.flatnonzero(mask.take(int(click[1 - axis]), 1 - axis))
        points = np.tile(click, (7, 1))
        points[:, axis] = [*np.linspace(line[0] + 2, line[-1] - 1, 5), line[0] - 3, line[-1] + 4]
        return PlanePrompt(points[:5], points[5:]), None
    if kind == "previous":
        matrix = np.eye(2) * rng.lognormal(0, 0.2) + rng.normal(0, 0.09, (2, 2))
        centre = np.argwhere(mask).mean(0)
        previous = ndimage.affine_transform(mask * 1.0, matrix, centre - matrix @ centre + rng.normal(0, 2, 2), order=1)
        previous = ndimage.gaussian_filter(previous + rng.normal(0, 1, mask.shape), 3) > 0.5
        return PlanePrompt(click[None]) if rng.random() < 0.3 else PlanePrompt(), previous
    inside = [random_click(rng, mask, 0.3) for _ in range(rng.integers(3))] + [click] * (kind == "clicks")
    distance = ndimage.distance_transform_cdt(~mask)
    near = np.argwhere((distance > 0) & (distance < rng.uniform(4, 16)))
    outside = near[rng.integers(len(near), size=rng.integers(4))] + 0.5 if len(near) else np.empty((0, 2))
    box = random_box(rng, mask) if kind == "box and clicks" else None
    return PlanePrompt(np.reshape(inside, (-1, 2)), outside, box), None


def next_batch(rng: np.random.Generator, sources: dict[str, list[Picture]], waiting: dict) -> tuple[Tensor, Tensor]:
    """Inputs (batch, channels, y, x) and targets (batch, y, x). Windows of each side are `waiting` for a full batch."""
    while True:
        pictures = sources[rng.choice(list(SHARES), p=np.divide(list(SHARES.values()), 100))]
        kind = rng.choice(list(KINDS), p=list(KINDS.values()))
        raw, target, taken = cut_window(rng, pictures, kind)
        if np.count_nonzero(target > 0.5) < MIN_AREA:
            continue
        raw = gamma(torch.from_numpy(raw), torch.tensor(rng.lognormal(0, 0.25))).float().numpy()
        if rng.random() < 0.3:
            noise = ndimage.gaussian_filter(rng.standard_normal(target.shape, np.float32), rng.uniform(0, 1.5))
            raw = raw + noise * (log_uniform(rng, 0.05, 0.6) * raw.std() / noise.std())
        if len(raw) == 1 and rng.random() < 0.12:
            raw = 1 - raw
        prompt, previous = random_prompt(rng, target > 0.5, kind)
        batch = waiting.setdefault(len(target), [])
        batch.append((network_input(in_three_channels(rng, raw), prompt, taken, previous), target))
        if len(batch) == BATCHES[len(target)]:
            inputs, targets = (torch.tensor(np.array(part)) for part in zip(*waiting.pop(len(target)), strict=True))
            return inputs.contiguous(memory_format=torch.channels_last), targets


def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy for each pixel of the object, so that small ones count as much as large ones, and soft IoU."""
    areas = targets.sum((1, 2))
    entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum((1, 2)) / (areas + 50)
    chances = logits.sigmoid()
    shared = (chances * targets).sum((1, 2))
    return (entropy + 0.5 * (1 - shared / (chances.sum((1, 2)) + areas - shared))).mean()


def first_network() -> unet.UNet:
    """The general model, with a first layer that also takes the prompt's channels."""
    weights = dict(load_general().network.state_dict())
    kernels = unet.standardised(weights["stem.weight"], weights["stem.gain"], centred=False)
    shape = (len(kernels), INPUT_CHANNELS - 3, 1, 1)
    added = 0.004 * torch.randn(shape, generator=torch.Generator().manual_seed(0)).expand(-1, -1, *kernels.shape[2:])
    kernels = torch.cat([kernels, added], 1)
    weights["stem.weight"], weights["stem.gain"] = unet.unstandardised(kernels, like=weights["stem.weight"])
    network = unet.build(SETTINGS, INPUT_CHANNELS)
    network.load_state_dict(weights, assign=True)
    return on_device(network, CPU, 2).requires_grad_()


def train(data: Path, work: Path, steps: int, minutes: float) -> None:
    deadline = time.monotonic() + 60 * minutes
    work.mkdir(parents=True, exist_ok=True)
    pictures, checkpoint = work / "pictures.pickle", work / "checkpoint.pt"
    if not pictures.exists():
        pictures.write_bytes(pickle.dumps(gather_pictures(data)))
    sources = pickle.loads(pictures.read_bytes())
    network = first_network()
    optimiser = make_optimiser(network, SETTINGS.training, CPU)
    step, waiting, losses = 0, {}, []
    if checkpoint.exists():
        step, weights, moments = torch.load(checkpoint)
        network.load_state_dict(weights)
        optimiser.load_state_dict(moments)
    while step < steps and time.monotonic() < deadline:
        inputs, targets = next_batch(np.random.default_rng(step), sources, waiting)
        for group in optimiser.param_groups:
            group["lr"] = learning_rate(SETTINGS.training, step, step / steps, is_timed=True)
        loss = loss_of(network(inputs, ["foreground"])["foreground"][:, 0], targets)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 2)
        optimiser.step()
        step += 1
        losses.append(loss.item())
        if step % 100 == 0:
            print(f"Step {step} of {steps}: loss {np.mean(losses[-100:]):.3f}", flush=True)
    torch.save((step, network.state_dict(), optimiser.state_dict()), checkpoint)
    contrast = (CONTRAST,) * INPUT_CHANNELS
    info = ModelInfo(settings=SETTINGS, channels=INPUT_CHANNELS, voxel_size=(1, 1), contrast=contrast, step=step)
    Model(info, network.state_dict(), CPU).save(work / "outliner.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--steps", type=int, default=3600)
    parser.add_argument("--minutes", type=float, default=np.inf, help="stop after this long, to resume later")
    arguments = parser.parse_args()
    train(arguments.data, arguments.work, arguments.steps, arguments.minutes)
