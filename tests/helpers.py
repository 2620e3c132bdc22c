"""Small simulated data, and settings that train quickly."""

import dataclasses
import functools

import numpy as np
import zarr
from scipy import ndimage

from affseg import simulation

TINY = {"network.width": 4, "training.batch": 2, "snapshots.interval": 0}


@functools.cache
def cells(seed=0, shape=(192, 192)):
    return _frozen(simulation.epithelium(shape, diameter=22, seed=seed))


@functools.cache
def nuclei(seed=0, shape=(12, 80, 80)):
    return _frozen(simulation.nuclei(shape, diameter=18, seed=seed))


@functools.cache
def flat_nuclei():
    """One plane of them, with a dozen or so."""
    volume = nuclei(0, (12, 128, 128))
    return dataclasses.replace(volume, raw=volume.raw[6], labels=volume.labels[6])


def scattered(side, count, radius=9, seed=0):
    """The labels (side, side) of `count` separate discs, on a jittered grid."""
    rng, step = np.random.default_rng(seed), int(3.4 * radius)
    labels, (y, x) = np.zeros((side, side), np.uint16), np.ogrid[:side, :side]
    places = [(a, b) for a in range(step, side - step // 2, step) for b in range(step, side - step // 2, step)]
    for number, (a, b) in enumerate(rng.permutation(places)[:count] + rng.integers(-2, 3, (count, 2)), 1):
        labels[(y - a) ** 2 + (x - b) ** 2 <= (radius * rng.uniform(0.85, 1.15)) ** 2] = number
    return labels


def photo(labels, seed=0, ground=100, signal=400):
    """Counts of photons: objects of about `signal` on top of the background."""
    rng = np.random.default_rng(seed)
    light = np.r_[0, rng.uniform(0.7, 1.1, labels.max())][labels]
    return rng.poisson(ground + signal * ndimage.gaussian_filter(light, 1)).astype(np.uint16)


def write_zarr(path, data, *, zarr_format=2, chunks="auto", **attributes):
    """Written by zarr itself, and not by the code under test."""
    zarr.create_array(path, data=data, chunks=chunks, zarr_format=zarr_format, attributes=attributes)
    return path


def _frozen(specimen):
    specimen.raw.flags.writeable = specimen.labels.flags.writeable = False
    return specimen
