"""The speed of each part of the engine, beside the best that it could be. Needs no data and no window.

    python benchmarks/speed.py [--device cuda] [--volume STORE] [--peers]

It runs on simulated data. With --volume, the 3D figures are for the `train` and `val` of a real store instead.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import mwatershed
import numpy as np
import torch
import zarr
from machine import describe_machine
from peers import interpreter_for
from scipy import ndimage

import affseg
from affseg import simulation
from affseg.annotation.pair import Pair
from affseg.geometry import Box
from affseg.inference.own_model import predictor_for
from affseg.inference.segment import fragments_of, graph_of, object_lut
from affseg.network.devices import CPU, memory_format
from affseg.network.model import Model, ModelInfo
from affseg.network.outputs import WATERSHED_INPUTS
from affseg.pipelines.datatypes import TrainingData, TrainingRequest
from affseg.pipelines.devices import choose_device
from affseg.pipelines.train import train
from affseg.progress import NO_MONITOR, Monitor
from affseg.settings import layout
from affseg.settings.choices import apply
from affseg.settings.schema import Settings
from affseg.store.project import Project
from affseg.text import counted
from affseg.training.control import TrainingControl
from affseg.training.events import Budget, Stepped
from affseg.training.objectives import Batches
from affseg.training.trainer import Trainer
from affseg.training.training_set import Surveys, TrainingSet

#: What was measured, our figure, the figure that it is compared with, and their unit.
Row = tuple[str, float, float, str]

TRAINING_SECONDS = 30
REPORTS_A_TURN, TURN_SECONDS = 5, 0.3
TILES = {
    2: [(256, 256), (512, 512), (512, 1024), (1024, 1024)],
    3: [(16, 128, 128), (32, 128, 128), (32, 256, 256), (64, 192, 192), (16, 512, 512)],
}
PREDICTED = {2: (6144, 6144), 3: (64, 1024, 1024)}


def rate(work: Callable[[], object], device: torch.device, seconds: float = 5) -> float:
    """Calls a second, after one to warm up."""
    finish = torch.get_device_module(device).synchronize
    work(), finish()
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        work()
        calls += 1
    finish()
    return calls / (time.perf_counter() - start)


def pair_of(raw: object, labels: object, voxel_size: tuple[float, ...] | None = None) -> Pair:
    return Pair(affseg.open_image(raw, voxel_size=voxel_size), affseg.open_labels(labels, voxel_size=voxel_size))


def time_training(pair: Pair, folder: Path, device: torch.device, seconds: float) -> tuple[Model, float]:
    """The model, and the steps a second of the whole job, with its validations, checkpoints and snapshots."""
    events: list = []
    request = TrainingRequest(TrainingData([pair]), {}, Budget(seconds), str(device))
    model = train(Project(folder), request, TrainingControl(), Monitor(events.append))
    last = [event.point for event in events if isinstance(event, Stepped)][-1]
    return model, last.step / last.seconds


def beside_busy_processes(pair: Pair, folder: Path, count: int) -> float:
    """Steps a second on the CPU."""
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        return time_training(pair, folder / f"beside-{count}", CPU, TRAINING_SECONDS)[1]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def training_set_of(pair: Pair, settings: Settings) -> TrainingSet:
    return TrainingSet(Surveys([pair], (), NO_MONITOR), settings, None, (), NO_MONITOR)


def on_a_fixed_batch(pair: Pair, info: ModelInfo, device: torch.device) -> Trainer:
    """The bare network and its optimiser, which take every step on the same batch."""
    trainer = Trainer(info, training_set_of(pair, info.settings).sampler, device, NO_MONITOR)
    batch = trainer.objectives[0].get(0)
    trainer.objectives[0].get = lambda number: batch
    return trainer


def against_a_fixed_batch(pair: Pair, model: Model, folder: Path) -> tuple[float, float]:
    """Steps a second of the whole job, and of the bare network. They take turns, since a machine's speed drifts."""
    bare, cores = on_a_fixed_batch(pair, model.info, model.device), torch.get_num_threads()
    points, bare_rates, bare_seconds = [], [], []

    def take_turn(event: object) -> None:
        if isinstance(event, Stepped):
            points.append((event.point.step, event.point.seconds - sum(bare_seconds)))
            if len(points) % REPORTS_A_TURN == 0:
                start, threads = time.perf_counter(), torch.get_num_threads()
                torch.set_num_threads(cores)
                bare_rates.append(rate(bare.step, model.device, TURN_SECONDS))
                torch.set_num_threads(threads)
                bare_seconds.append(time.perf_counter() - start)

    request = TrainingRequest(TrainingData([pair]), {}, Budget(TRAINING_SECONDS), str(model.device))
    train(Project(folder), request, TrainingControl(), Monitor(take_turn))
    return np.divide(*points[-1]), np.mean(bare_rates)


def batch_rates(pair: Pair, model: Model, out: Path) -> tuple[float, float]:
    """Ours and gunpowder's, for the same patches, offsets and descriptors, with every augmentation on."""
    settings = apply(model.settings, {"augment.slipped_planes": True, "augment.missing_planes": True})
    batches, numbers = Batches(training_set_of(pair, settings).sampler, settings, model.device), iter(range(10**9))
    job = {
        "patch": settings.training.patch,
        "batch": settings.training.batch,
        "offsets": settings.offsets,
        "sigma": [settings.targets.descriptor_sigma / size for size in pair.raw.voxel_size],
    }
    np.savez(out / "pair.npz", raw=pair.raw.read()[0], labels=pair.labels.read())
    script = Path(__file__).with_name("gunpowder_batches.py")
    theirs = subprocess.check_output([interpreter_for("gunpowder", out), script, out / "pair.npz", json.dumps(job)])
    return rate(lambda: batches.get(next(numbers)), model.device), float(theirs.split()[-1])


@torch.inference_mode()
def network_alone(model: Model) -> float:
    """Useful megavoxels a second at the best tile size: each tile is read with its halo, which is thrown away."""
    network, ndim, rates = model.settings.network, model.settings.ndim, []
    for tile in TILES[ndim]:
        context = Box.of_shape(tile).grow(layout.halo(network)).snap(layout.stride(network))
        padded, keep = context.shape, Box.at(np.negative(context.start), tile)
        raw = torch.rand(1, 1, *padded, device=model.device).contiguous(memory_format=memory_format(model.device, ndim))
        rates.append(
            np.prod(tile) * rate(functools.partial(model.network, raw, WATERSHED_INPUTS, keep), model.device, 2) / 1e6
        )
    return max(rates)


def zarr_to_zarr(command: Callable, pair: Pair, model: Model, folder: Path) -> float:
    """Megavoxels a second."""
    raw, shape = pair.raw.read()[0], PREDICTED[model.settings.ndim]
    large = np.pad(raw, [(0, max(n - have, 0)) for n, have in zip(shape, raw.shape, strict=True)], "symmetric")
    zarr.create_array(folder / "raw.zarr", data=large[Box.of_shape(shape).slices], overwrite=True)
    start = time.perf_counter()
    command(model, folder / "raw.zarr", folder / "out.zarr", overwrite=True)
    return np.prod(shape) / (time.perf_counter() - start) / 1e6


def watersheds(pair: Pair, model: Model) -> Iterator[Row]:
    """Ours against one `mwatershed.agglom` call, which is given its best bias and an untimed clean-up."""
    prediction, truth = predictor_for(model, pair.raw, NO_MONITOR).predict(pair.raw.box, 0), pair.labels.read()
    start = time.perf_counter()
    fragments = fragments_of(prediction, model.settings)
    objects = object_lut(graph_of(fragments, prediction), model.settings)[fragments]
    seconds, theirs = time.perf_counter() - start, []
    offsets = [list(offset) for offset in prediction.offsets]
    strides = [[1, 1, 1]] * 3 + [[1, 3, 3]] * (len(offsets) - 3)
    for bias in (0.3, 0.5, 0.7):
        weights, start = prediction.affinities.astype(float) - bias, time.perf_counter()
        found = mwatershed.agglom(weights, offsets, strides=strides)
        took = time.perf_counter() - start
        found[(np.bincount(found.ravel().astype(int)) < model.settings.segment.min_size)[found]] = 0
        nearest = ndimage.distance_transform_edt(found == 0, pair.raw.voxel_size, False, True)
        theirs.append((affseg.evaluate(found[tuple(nearest)], truth).voi, took))
    voi, took = min(theirs)
    yield "3D affinities to objects, against mwatershed", truth.size / seconds / 1e6, truth.size / took / 1e6, "MVx/s"
    yield "3D voi of those objects, against mwatershed's", affseg.evaluate(objects, truth).voi, voi, "bits"


def measure(pairs: tuple[Pair, Pair], options: argparse.Namespace, folder: Path) -> Iterator[Row]:
    pair, unseen = pairs
    name = f"{len(pair.raw.shape)}D"
    model, steps = time_training(pair, folder / name, choose_device(options.device), TRAINING_SECONDS)
    yield (
        f"{name} training, against one fixed batch",
        *against_a_fixed_batch(pair, model, folder / f"{name}-in-turns"),
        "steps/s",
    )
    for count in (1, 4) if name == "2D" and model.device == CPU else ():
        crowded = beside_busy_processes(pair, folder, count)
        yield (
            f"2D training beside {counted(count, 'busy process', 'busy processes')}, against alone",
            crowded,
            steps,
            "steps/s",
        )
    if options.peers:
        yield f"{name} batches, against gunpowder and lsd-lite", *batch_rates(pair, model, options.out), "batches/s"
    alone = network_alone(model)
    for command in (affseg.predict, affseg.segment):
        speed = zarr_to_zarr(command, pair, model, folder)
        yield f"{name} `{command.__name__}`, zarr to zarr, against the network alone", speed, alone, "MVx/s"
    if name == "3D":
        yield from watersheds(unseen, model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device")
    parser.add_argument("--volume", type=Path)
    parser.add_argument("--peers", action="store_true", help="also time gunpowder, in an environment of its own")
    parser.add_argument("--out", type=Path, default=Path("benchmark-output"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    flat, volumes = (
        [pair_of(made.raw, made.labels, made.frame.voxel_size) for made in (simulate(seed=0), simulate(seed=1))]
        for simulate in (simulation.epithelium, simulation.nuclei)
    )
    if options.volume:
        volumes = [pair_of(*(options.volume / s / name for name in ("raw", "labels"))) for s in ("train", "val")]
    print(f"{describe_machine()}\n\n| Measurement | affseg | Compared with | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=options.out) as folder:
        for pairs in (flat, volumes):
            for title, ours, other, unit in measure(pairs, options, Path(folder)):
                print(f"| {title} | {ours:.3g} {unit} | {other:.3g} {unit} | {ours / other:.2f} |", flush=True)
    helping = rate(lambda: subprocess.check_output([sys.executable, "-m", "affseg", "--help"]), torch.device("cpu"), 2)
    print(f"| `affseg --help` | {1 / helping:.2f} s | | |")


if __name__ == "__main__":
    main()
