"""The time of a merge, a split and an undo on a stored result of a gigavoxel, with a million fragments.

The result is simulated, and made without a network. Each time covers working the edit out, saving it to disk, and
reading the whole plane again, as the window must. Affinities are stored only in the block in which the edits are
made, since no others are read.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from machine import describe_machine

from affseg.analysis.correcting import edits, seeded
from affseg.analysis.correcting.corrections import Corrections
from affseg.analysis.correcting.journal import Edit, Filters
from affseg.blockwise.plan import BlockPlan
from affseg.geometry import Box
from affseg.inference.result import (
    OUTPUTS,
    Segmentation,
    fragments_image,
    open_segmentation,
    outputs_image,
    write_graph,
)
from affseg.network.outputs import watershed_inputs
from affseg.ops.fragments import Edges, FragmentBoxes, FragmentGraph
from affseg.progress import NO_MONITOR
from affseg.settings.schema import DataSettings, Settings
from affseg.store.image import ImageSpec, stored_like
from affseg.store.opening import as_image

FRAGMENT = (4, 16, 16)
#: A small object is this many fragments along each axis.
SMALL = 4
OFFSETS = [[-1, 0, 0], [0, -1, 0], [0, 0, -1]]
REPEATS = 7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=1024, help="of the cube, in voxels: a multiple of 256")
    side = parser.parse_args().side
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch:
        folder, began = Path(scratch), time.perf_counter()
        result = simulate(folder, (side,) * 3)
        print(
            f"Made {result.box.size:,} voxels, {len(result.lut) - 1:,} fragments and {result.count:,} objects", end=""
        )
        print(f" in {time.perf_counter() - began:.0f} s")
        measure(Corrections(result, folder / "corrections"))


def measure(corrections: Corrections) -> None:
    first = corrections.current
    # Points in a small object, and in the large one, which crosses the whole volume.
    small, large = (18, 104, 88), (2, 8, 8)
    names = [first.object_at(0, point) for point in (small, (18, 168, 88), large)]
    print(f"The small object has {first.sizes[names[0]]:,} voxels, and the large one {first.sizes[names[2]]:,}")
    gestures: dict[str, Callable[[], Edit]] = {
        "merge two small objects": lambda: edits.merge(corrections.current, names[:2]),
        "merge with the large object": lambda: edits.merge(corrections.current, names[1:]),
        "split a small object": lambda: seeded.split(corrections.current, 0, [small, (26, 104, 120)]),
        "split it within a fragment": lambda: seeded.split(corrections.current, 0, [small, (18, 106, 91)]),
        "split the large object": lambda: seeded.split(corrections.current, 0, [large, (2, 8, 200)]),
        "split that within a fragment": lambda: seeded.split(corrections.current, 0, [large, (2, 10, 11)]),
        "delete": lambda: edits.delete(corrections.current, names[:1]),
        "paint": lambda: edits.stroke(
            corrections.current, names[0], np.array([(18, 104, x) for x in range(88, 200)]), (0, 4, 4), 0
        ),
        "filter": lambda: edits.set_filters(Filters(smallest=100, at_border=True)),
    }
    plane = Box((18, 0, 0), (19, *first.box.shape[1:]))

    def timed(change: Callable[[], object]) -> float:
        began = time.perf_counter()
        change()
        corrections.current.objects.read(plane)
        return time.perf_counter() - began

    print(f"{'seconds, of ' + str(REPEATS):30}  median   worst    undo   worst")
    for name, gesture in gestures.items():
        times = [
            (timed(lambda make=gesture: corrections.apply(make())), timed(corrections.undo)) for _ in range(REPEATS)
        ]
        figures = (figure(column) for column in zip(*times, strict=True) for figure in (np.median, max))
        print(f"{name:30}" + "".join(f"{figure:8.3f}" for figure in figures))


def simulate(folder: Path, shape: tuple[int, ...]) -> Segmentation:
    """Every block holds the same wavy bricks, under ids of its own."""
    plan, image = BlockPlan(shape), as_image(np.broadcast_to(np.uint8(0), shape), ImageSpec(axes="zyx"))
    per_block = np.floor_divide(plan.block, FRAGMENT)
    z, y, x = np.indices(plan.block, sparse=True)
    wavy = (z, y + 2 * np.sin(x / 7 + z), x + 2 * np.sin(y / 5 + z))
    bricks = [
        np.clip(along // n, 0, most - 1).astype(int) for along, n, most in zip(wavy, FRAGMENT, per_block, strict=True)
    ]
    local = np.ravel_multi_index(bricks, per_block).astype(np.uint32) + 1
    fragments = fragments_image(folder, image, plan.block)
    for block in plan:
        fragments.write(0, block.box, local)
    fragments.finish(NO_MONITOR)

    rng = np.random.default_rng(0)
    names = watershed_inputs(OFFSETS).channel_names
    outputs = outputs_image(folder / OUTPUTS, image, plan.block, np.uint8, {"offsets": OFFSETS, "channel_names": names})
    same = np.stack([*(local == np.roll(local, 1, axis) for axis in range(3)), local > 0])
    outputs.write(0, plan[0].box, (130 + 100 * same + rng.integers(0, 25, same.shape)).astype(np.uint8))

    count, places = int(local.max()), FragmentBoxes.of(local)
    earlier = count * np.arange(len(plan)).reshape(plan.grid)
    ids = np.kron(earlier[0], np.ones(per_block, int)) + np.tile(np.arange(count).reshape(per_block) + 1, plan.grid[1:])
    pairs = np.concatenate([np.stack([np.delete(ids, end, axis).ravel() for end in (-1, 0)], 1) for axis in range(3)])
    corners = np.array([block.box.start for block in plan])[:, None]
    starts, stops = (
        np.vstack([[0, 0, 0], *(corners + corner[1:])]).astype(np.int32) for corner in (places.starts, places.stops)
    )
    graph = FragmentGraph(
        np.append(0, np.tile(np.bincount(local.ravel())[1:], len(plan))),
        Edges.join([Edges(pairs, rng.uniform(0.3, 0.9, len(pairs)), np.full(len(pairs), 64.0))]),
        FragmentBoxes(np.zeros(len(starts), np.int32), starts, stops),
    )
    table = np.zeros(len(starts), np.uint32)
    table[ids] = objects_of(ids.shape)
    settings = Settings(data=DataSettings(objects_fill=True))
    made = Segmentation(image, image.box, None, stored_like(fragments.levels[0], image, ""), graph, settings, table)
    write_graph(made, folder, fragments, earlier, plan.block)
    return open_segmentation(folder, image)


def objects_of(shape: tuple[int, ...]) -> np.ndarray:
    """The object of each brick: cubes of bricks, and a scaffold of beams through them all, which is object 1."""
    cubes = np.indices(shape) // SMALL
    is_beam = np.any([(a % 4 == 0) & (b % 4 == 0) for a, b in itertools.combinations(cubes, 2)], axis=0)
    names = np.where(is_beam, 0, np.ravel_multi_index(tuple(cubes), np.floor_divide(shape, SMALL)))
    return np.unique(names, return_inverse=True)[1].reshape(shape) + 1


if __name__ == "__main__":
    main()
