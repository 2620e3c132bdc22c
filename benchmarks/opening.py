"""Time and memory to open a 1 TB zarr and show a plane, and the time to refuse absurd metadata.

Run it with a display, or under `xvfb-run`; `--no-window` only reads the plane.
"""

import argparse
import json
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import zarr

from affseg import InputError, open_image
from affseg.store import limits

SHAPE, CHUNKS = (10_000, 10_000, 10_000), (64, 64, 64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-window", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path = write_terabyte(Path(scratch, "large.zarr"))
        report("Open", lambda: open_image(path))
        report("Open, and read 1024 x 1024", lambda: open_image(path).read(np.s_[4999:5000, 4608:5632, 4608:5632]))
        report("Open, and read a whole plane", lambda: open_image(path).read(np.s_[4999:5000, :, :]))
        if not options.no_window:
            show_in_napari(path)
        for name, absurd in write_absurd(Path(scratch)).items():
            report(f"Refuse {name}", lambda absurd=absurd: expect_refusal(absurd))


def write_terabyte(path: Path) -> Path:
    """With no pyramid, and chunks only around the middle, which is where napari starts."""
    array = zarr.create_array(path, shape=SHAPE, chunks=CHUNKS, dtype="u1")
    array[4992:5056, 4608:5632, 4608:5632] = np.random.default_rng(0).integers(1, 255, (64, 1024, 1024), "u1")
    return path


def show_in_napari(path: Path) -> None:
    import napari

    viewer = napari.Viewer()
    # The first layer of any size costs napari its own start-up.
    viewer.add_image(np.eye(9))
    viewer.screenshot(flash=False)
    viewer.layers.clear()

    def show() -> None:
        viewer.open(path, plugin="napari-affseg")
        if not viewer.screenshot(flash=False)[..., :3].any():
            raise SystemExit("The plane was not drawn.")

    report("Open in napari, and draw a plane", show)
    viewer.close()


def write_absurd(folder: Path) -> dict[str, Path]:
    size, depth, count = folder / "size.zarr", folder / "depth.zarr", folder / "count.zarr"
    zarr.create_array(size, shape=(1, 1, 1), dtype="u1", zarr_format=2)
    (size / ".zarray").write_text(json.dumps(json.loads((size / ".zarray").read_text()) | {"shape": [10**18] * 3}))
    depth.joinpath(*"g" * 60).mkdir(parents=True)
    for number in range(limits.MAX_ENTRIES + 1):
        (count / str(number)).mkdir(parents=True)
    return {"an absurd size": size, "an absurd depth": depth, "an absurd count": count}


def expect_refusal(path: Path) -> None:
    try:
        open_image(path)
    except InputError as error:
        if "limit" in str(error):
            return
    raise SystemExit(f"{path} was not refused for passing a limit.")


def report(name: str, work: Callable[[], object]) -> None:
    process, finished = psutil.Process(), threading.Event()
    used = [process.memory_info().rss]

    def watch() -> None:
        while not finished.wait(0.005):
            used.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    work()
    seconds = time.perf_counter() - started
    finished.set()
    print(f"{name:<34}{seconds:6.2f} s {(max(used) - used[0]) / 1e6:6.0f} MB more")


if __name__ == "__main__":
    main()
