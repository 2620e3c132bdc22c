"""Small simulated data, and settings that train quickly."""

import dataclasses
import functools

import zarr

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


def write_zarr(path, data, *, zarr_format=2, chunks="auto", **attributes):
    """Written by zarr itself, and not by the code under test."""
    zarr.create_array(path, data=data, chunks=chunks, zarr_format=zarr_format, attributes=attributes)
    return path


def _frozen(specimen):
    specimen.raw.flags.writeable = specimen.labels.flags.writeable = False
    return specimen
