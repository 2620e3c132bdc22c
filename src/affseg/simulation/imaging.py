"""What the simulated specimens share: smooth random fields, and a microscope."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from affseg.geometry import Frame, Shape


@dataclass(frozen=True)
class Specimen:
    raw: np.ndarray  #: uint8, (*space)
    labels: np.ndarray  #: uint32, (*space)
    frame: Frame


def smooth_noise(rng: np.random.Generator, shape: Shape, sigma: float | np.ndarray) -> np.ndarray:
    """A random field with a standard deviation of 1 that varies over about `sigma` voxels."""
    spectrum = ndimage.fourier_gaussian(np.fft.rfftn(rng.standard_normal(shape)), sigma, n=shape[-1])
    spectrum.flat[0] = 0
    field = np.fft.irfftn(spectrum, shape, axes=range(len(shape)))
    return field / max(field.std(), 1e-12)


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def photograph(rng: np.random.Generator, dye: np.ndarray, blur: float | Sequence[float], photons: float) -> np.ndarray:
    """Uint8 counts of a `dye` around 0-1, with uneven light, blur, shot noise and read noise."""
    light = np.exp(0.15 * smooth_noise(rng, dye.shape[-2:], min(dye.shape[-2:]) / 6))
    counts = rng.poisson(photons * ndimage.gaussian_filter(dye * light, blur)) + rng.normal(0, 1, dye.shape)
    return np.clip(8 + counts * 190 / photons, 0, 255).astype(np.uint8)
