"""Large images: the memory of training; the seams, memory and speed of segmenting, and its result after being killed.

    python benchmarks/large.py DATA [--models FOLDER] [--only training seams sizes picture kills] [--shrink N]
    python benchmarks/large.py DATA --only release --release CHECKOUT

DATA holds snemi3d.zarr and dsb2018.zarr. FOLDER holds a project for each, by those names; one that is missing is
trained for 60 s. Large images are mirrored copies of the `test` splits, and need some 3 GB of disk in OUT.
CHECKOUT holds an earlier release. That then trains the models, and is timed beside this one.
"""

import argparse
import contextlib
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import zarr
from distributed import LocalCluster
from machine import describe_machine
from skimage.segmentation import relabel_sequential

import affseg
from affseg.blockwise import plan
from affseg.geometry import Box, Shape, format_shape

#: What was measured, and the result.
Row = tuple[str, str]

VOLUMES = ((96, 1024, 1024), (240, 2048, 2048))
PICTURE = (25_000, 40_000)
COMPARED = {"dsb2018": (10_240, 10_240), "snemi3d": (96, 1024, 1024)}
#: At least ten times the `train` splits.
LABELLED = {"dsb2018": (11_000, 11_000), "snemi3d": (160, 1024, 1024)}
KILLED, KILLS = (96, 1024, 1024), 10


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self._data, self._models, self._shrink, self._folder = options.data, options.models, options.shrink, folder
        self._release = options.release and os.environ | {"PYTHONPATH": str(options.release / "src")}

    def training(self) -> Iterator[Row]:
        for name, shape in LABELLED.items():
            data = ["--raw", self._mirrored(name, shape), "--labels", self._mirrored(name, shape, labels=True)]
            project = self._folder / f"large-{name}"
            seconds, peak, _ = run([sys.executable, "-m", "affseg", "train", project, *data, "--seconds", "30"])
            yield f"`train` for 30 s on `{name}`, {format_shape(shape)}", f"{seconds:.0f} s, peak {peak / 1e9:.2f} GB"

    def seams(self) -> Iterator[Row]:
        for name, block, metric in (("snemi3d", (25, 150, 150), "voi"), ("dsb2018", (300, 300), "ap50")):
            raw, truth = self._test_split(name)
            scores = []
            for shape in (raw.shape, block):
                with mock.patch.dict(plan.BLOCK, {raw.ndim: shape}):
                    scores.append(getattr(affseg.evaluate(affseg.segment(self._model(name), raw), truth), metric))
            count = len(plan.BlockPlan(raw.shape, block=block))
            yield f"`{name}` {metric}, in one block and in {count}", f"{scores[0]:.3f}, {scores[1]:.3f}"

    def sizes(self) -> Iterator[Row]:
        for shape in VOLUMES:
            yield self._timed("snemi3d", shape)

    def picture(self) -> Iterator[Row]:
        yield self._timed("dsb2018", PICTURE)

    def release(self) -> Iterator[Row]:
        for name, shape in COMPARED.items():
            raw, before, now = self._mirrored(name, shape), self._folder / "before.zarr", self._folder / "now.zarr"
            theirs = run([*self._command(name, raw, before), "--overwrite"], self._release)[0]
            ours = run([*self._command(name, raw, now), "--overwrite"])[0]
            figures = f"{ours:.0f} s against {theirs:.0f} s, {theirs / ours:.2f} times as fast"
            yield f"`{name}`, {format_shape(shape)}", f"{figures}; ap50 {affseg.evaluate(now, before).ap50:.3f}"

    def kills(self) -> Iterator[Row]:
        raw, rng = self._mirrored("snemi3d", KILLED), random.Random(0)
        calm, killed, shared = (self._folder / f"{name}.zarr" for name in ("calm", "killed", "shared"))
        starting = run([sys.executable, "-c", "import affseg.pipelines.segment"])[0]
        working = max(run(self._command("snemi3d", raw, calm))[0] - starting, 1)
        kills, verdicts, command = 0, set(), self._command("snemi3d", raw, killed)
        while kills < KILLS:
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(starting + rng.uniform(0, 2.5 * working / KILLS))
            process.kill()
            kills += process.wait() != 0
            if kills == KILLS and not killed.exists():
                run(command)
            # A run that gets to its end too soon is checked, and another is begun.
            if killed.exists():
                verdicts.add(verdict(calm, killed))
                shutil.rmtree(killed)
        yield f"After {kills} kills at random times", "; ".join(sorted(verdicts))
        with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
            worker = psutil.Process(cluster.workers[0].pid)
            threading.Timer(2 * starting + working / 3, worker.kill).start()
            run([*self._command("snemi3d", raw, shared), "--scheduler", cluster.scheduler_address])
            yield f"On two dask workers, {'none' if worker.is_running() else 'one'} killed", verdict(calm, shared)

    def _timed(self, name: str, shape: Shape) -> Row:
        raw, out = self._mirrored(name, shape), self._folder / "objects.zarr"
        seconds, peak, said = run([*self._command(name, raw, out), "--overwrite"])
        shape = affseg.open_image(raw).shape
        speed = math.prod(shape) / seconds / 1e6
        figures = f"{seconds:.0f} s, {speed:.2f} MVx/s, peak {peak / 1e9:.2f} GB, {int(said.split()[1]):,} objects"
        return f"`{name}`, {format_shape(shape)}, zarr to zarr", figures

    def _command(self, name: str, raw: Path, out: Path) -> list:
        return [sys.executable, "-m", "affseg", "segment", self._model(name), raw, out]

    def _model(self, name: str) -> Path:
        project, store = self._models / name, self._data / f"{name}.zarr"
        if not project.exists():
            training = ["--raw", store / "train/raw", "--labels", store / "train/labels", "--seconds", "60"]
            validation = ["--val-raw", store / "val/raw", "--val-labels", store / "val/labels"]
            run([sys.executable, "-m", "affseg", "train", project, *training, *validation], self._release)
        return project

    def _test_split(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The raw and the labels. Separate pictures are laid out as a square mosaic."""
        store = self._data / f"{name}.zarr/test"
        raw, labels = affseg.open_image(store / "raw"), affseg.open_labels(store / "labels")
        if raw.samples == 1:
            return raw.read()[0], labels.read()
        side = math.isqrt(raw.samples)
        rows = np.arange(side**2).reshape(side, side).tolist()

        def scaled(sample: int) -> np.ndarray:
            # The pictures come from many microscopes, whereas one large image has one range of intensities.
            low, high = np.percentile(picture := raw.read(sample=sample)[0], (1, 99.8))
            return np.clip(20 + 200 * (picture - low) / max(high - low, 1), 0, 255).astype(np.uint8)

        def distinct(sample: int) -> np.ndarray:
            return np.where((ids := labels.read(sample=sample).astype(np.uint32)) > 0, ids + 2**16 * sample, 0)

        return tuple(np.block([[part(sample) for sample in row] for row in rows]) for part in (scaled, distinct))

    def _mirrored(self, name: str, shape: Shape, *, labels: bool = False) -> Path:
        """Copies of the `test` split's raw, or of its `labels` with other ids in each copy."""
        tile, path = self._test_split(name)[labels], self._folder / ("labels.zarr" if labels else "raw.zarr")
        if labels:
            tile = relabel_sequential(tile.astype(np.uint32))[0]
        shape = (*shape[:-2], *(n // self._shrink for n in shape[-2:]))
        chunks = (16, 256, 256) if tile.ndim == 3 else (1024, 1024)
        array = zarr.create_array(path, shape=shape, dtype=tile.dtype, chunks=chunks, overwrite=True)
        picks = [np.pad(np.arange(have), (0, n), "symmetric") for have, n in zip(tile.shape, shape, strict=True)]
        grid = plan.BlockPlan(shape, block=tile.shape).grid[1:]
        for box in Box.of_shape(shape).tiles((*chunks[:-1], shape[-1])):
            values = tile[np.ix_(*(pick[part] for pick, part in zip(picks, box.slices, strict=True)))]
            if labels:
                places = [along // side for along, side in zip(np.ogrid[box.slices], tile.shape, strict=True)]
                values = np.where(values > 0, values + tile.max() * np.ravel_multi_index(places, grid), 0)
            array[box.slices] = values
        return path


def run(command: list, environment: dict[str, str] | None = None) -> tuple[float, int, str]:
    """The seconds that it takes, its peak memory in bytes, and its standard output."""
    with tempfile.TemporaryFile("w+") as log:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment)
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
        log.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(log.read())
    return time.perf_counter() - start, peak, process.stdout.read()


def verdict(expected: Path, found: Path) -> str:
    is_same = np.array_equal(affseg.open_labels(expected).read(), affseg.open_labels(found).read())
    return "the same id in every voxel" if is_same else "DIFFERENT objects"


def main() -> None:
    parts = ["training", "seams", "sizes", "picture", "kills"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", type=Path, default=Path("benchmark-output/models"))
    parser.add_argument("--only", nargs="+", choices=[*parts, "release"], default=parts)
    parser.add_argument("--release", type=Path, metavar="CHECKOUT")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sides of large images by this, for a trial")
    parser.add_argument("--out", type=Path, default=Path("benchmark-output"))
    options = parser.parse_args()
    if "release" in options.only and not options.release:
        parser.error("Name the checkout of the release to compare with (--release).")
    options.out.mkdir(parents=True, exist_ok=True)
    print(f"{describe_machine()}\n\n| Measurement | Result |\n|---|---|")
    with tempfile.TemporaryDirectory(dir=options.out) as folder:
        for part in options.only:
            for title, result in getattr(Bench(options, Path(folder)), part)():
                print(f"| {title} | {result} |", flush=True)


if __name__ == "__main__":
    main()
