"""Prints how many batches a second gunpowder and lsd-lite make. `speed.py` runs this in gunpowder's environment."""

import json
import sys
import time

import gunpowder as gp
import numpy as np
from funlib.persistence import Array
from lsd_lite import get_lsds

SECONDS = 10


def pipeline(arrays, job, keys):
    raw, labels, affinities = keys
    ndim = len(job["patch"])
    ones, plane = gp.Coordinate((1,) * ndim), [ndim - 2, ndim - 1]
    margin = [(n, n) for n in (2, 48, 48)[-ndim:]]
    scaled = np.pad(arrays["raw"] / arrays["raw"].max(), margin).astype(np.float32)
    sources = (
        gp.ArraySource(raw, Array(scaled, voxel_size=ones), interpolatable=True),
        gp.ArraySource(labels, Array(np.pad(arrays["labels"], margin), voxel_size=ones), interpolatable=False),
    )
    bend = gp.DeformAugment(gp.Coordinate(24, 24), (2.0, 2.0), scale_interval=(0.8, 1.25), subsample=4, spatial_dims=2)
    chain = sources + gp.MergeProvider() + gp.RandomLocation() + bend + gp.SimpleAugment(transpose_only=plane)
    chain += gp.IntensityAugment(raw, 1 / 1.3, 1.3, -0.1, 0.1)
    chain += gp.NoiseAugment(raw, var=0.05**2)
    if ndim == 3:
        chain += gp.DefectAugment(raw, prob_missing=0.01, prob_low_contrast=0)
    chain += gp.GrowBoundary(labels, only_xy=ndim == 3)
    return chain + gp.AddAffinities(job["offsets"], labels, affinities, dtype=np.float32) + gp.Stack(job["batch"])


def main():
    job, keys = json.loads(sys.argv[2]), [gp.ArrayKey(name) for name in ("RAW", "LABELS", "AFFINITIES")]
    chain, request = pipeline(np.load(sys.argv[1]), job, keys), gp.BatchRequest()
    for key in keys:
        request.add(key, gp.Coordinate(job["patch"]))
    with gp.build(chain):
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < SECONDS:
            for labels in chain.request_batch(request)[keys[1]].data:
                get_lsds(labels, sigma=tuple(job["sigma"]), downsample=2)
            count += 1
        print(count / (time.perf_counter() - start))


if __name__ == "__main__":
    main()
