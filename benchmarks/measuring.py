"""The time and the memory that measuring takes on simulated volumes of growing size, which are never held whole.

    python benchmarks/measuring.py 64 256

Each number is the planes of a volume of 512 x 512, packed with balls 40 voxels wide, under float32 noise.
"""

import argparse
import resource
import time

import numpy as np
from machine import describe_machine

import affseg
from affseg.geometry import Box
from affseg.store.lazy import LazyArray

SIDE, SPACING, RADIUS = 512, 48, 20


class Balls(LazyArray):
    def read_box(self, box: Box) -> np.ndarray:
        cells, places = zip(*(np.divmod(along, SPACING) for along in np.ogrid[box.slices]), strict=True)
        is_inside = sum((place - SPACING / 2).astype(np.float32) ** 2 for place in places) <= RADIUS**2
        return (1 + (cells[0] * SIDE + cells[1]) * SIDE + cells[2]).astype(np.uint32) * is_inside


class Noise(LazyArray):
    def read_box(self, box: Box) -> np.ndarray:
        z, y, x = (along.astype(np.uint32) for along in np.ogrid[box.slices])
        return (z * 73856093 ^ y * 19349663 ^ x * 83492791).astype(np.float32) / 2**32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("planes", type=int, nargs="+")
    print(f"{describe_machine()}\n\n| Megavoxels | Objects | CPU seconds | Peak memory, MB |\n|---|---|---|---|")
    # The peak is that of the whole process, so the smallest comes first.
    for planes in sorted(parser.parse_args().planes):
        shape, start = (planes, SIDE, SIDE), time.process_time()
        table = affseg.measure(Balls(shape, np.uint32), raw=Noise(shape, np.float32), axes="zyx")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
        print(f"| {np.prod(shape) / 1e6:.0f} | {len(table):,} | {time.process_time() - start:.1f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
