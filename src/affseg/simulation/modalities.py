"""Pictures of flat labels in many kinds of microscopy, for training the general model.

These are caricatures, drawn from how each contrast arises, and far more varied than any one microscope.
"""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from affseg.geometry import Shape
from affseg.simulation import shapes
from affseg.simulation.imaging import log_uniform, smooth_noise


class Slide:
    """Labels (y, x) with the maps and random textures that every modality draws from. All maps are floats (y, x)."""

    def __init__(self, rng: np.random.Generator, labels: np.ndarray) -> None:
        self.rng, self.labels, self.shape = rng, labels, labels.shape
        self.inside = (labels > 0).astype(float)
        is_edge = np.zeros(labels.shape, bool)
        for line, edge in ((labels, is_edge), (labels.T, is_edge.T)):
            differs = line[1:] != line[:-1]
            edge[1:] |= differs
            edge[:-1] |= differs
        #: In pixels, to the nearest outline, from either side.
        self.distance = ndimage.distance_transform_edt(~is_edge) + 0.5
        radii = np.zeros(labels.max() + 1)
        np.maximum.at(radii, labels.ravel(), self.distance.ravel())
        #: Half the width of a usual object, in pixels.
        self.radius = max(float(np.median(radii[1:][radii[1:] > 0])), 2) if labels.any() else 10.0
        #: From 0 at an object's outline to 1 in its middle.
        self.depth = self.distance / radii[labels] * self.inside

    def dome(self, flatness: float) -> np.ndarray:
        """The thickness of objects, 0 to 1: round for a `flatness` of 1, and with steeper sides above that."""
        return np.sqrt(1 - (1 - np.minimum(self.depth * flatness, 1)) ** 2)

    def outline(self, width: float) -> np.ndarray:
        return np.exp(-0.5 * (self.distance / width) ** 2)

    def per_object(self, spread: float) -> np.ndarray:
        """A log-normal factor for each object, and 0 on the background."""
        return np.exp(spread * self.rng.standard_normal(self.labels.max() + 1).clip(-2, 2))[self.labels] * self.inside

    def noise(self, low: float, high: float) -> np.ndarray:
        """A random field of unit deviation, whose grain lies between these numbers of pixels."""
        return smooth_noise(self.rng, self.shape, log_uniform(self.rng, low, high))

    def texture(self, most: float) -> np.ndarray:
        """A factor around 1, with fine and coarse grain."""
        fine, coarse = self.rng.uniform(0, most, 2)
        return np.exp(fine * self.noise(0.6, 1.6) + coarse * self.noise(1.5, max(self.radius / 2, 2)))

    def spots(self, size: float, rarity: float) -> np.ndarray:
        """Specks, 0 to 1, where a random field with a grain of `size` pixels passes `rarity` deviations."""
        return np.clip(3 * (smooth_noise(self.rng, self.shape, max(size, 0.7)) - rarity), 0, 1)

    def debris(self) -> np.ndarray:
        """Specks far smaller than the objects, in about half of the pictures."""
        if self.rng.random() < 0.5:
            return np.zeros(self.shape)
        return self.spots(self.radius * self.rng.uniform(0.08, 0.22), self.rng.uniform(2.3, 3.3))

    def nuclei(self) -> np.ndarray:
        """A soft blob, 0 to 1, within each object."""
        edge = self.rng.uniform(0.35, 0.6)
        return np.clip(8 * (_blur(self.depth, self.radius / 5) + 0.05 * self.noise(3, 8) - edge), 0, 1) * self.inside

    def fibres(self) -> np.ndarray:
        """Wavy streaks of unit deviation."""
        streaks = smooth_noise(self.rng, self.shape, np.array([self.rng.uniform(0.7, 2), self.rng.uniform(2, 12)]))
        places = np.indices(self.shape, float)
        places[0] += self.rng.uniform(2, 14) * self.noise(15, 30)
        return ndimage.map_coordinates(streaks, places, order=1, mode="mirror")


def fluorescence(slide: Slide) -> np.ndarray:
    """Filled objects, dim beside bright, with nucleoli or foci, haze and debris."""
    rng = slide.rng
    dye = slide.per_object(rng.uniform(0.05, 0.55)) * slide.dome(log_uniform(rng, 1, 6)) * slide.texture(0.25)
    dye *= 1 + rng.uniform(-0.7, 1.2) * slide.spots(slide.radius * rng.uniform(0.07, 0.2), rng.uniform(1, 2.4))
    dye *= 1 + rng.choice([0, 0, rng.uniform(0, 1.2)]) * slide.outline(rng.uniform(1, 2.5))
    haze = rng.uniform(0, 0.5) * _blur(dye, slide.radius * rng.uniform(0.5, 2)) * slide.texture(0.2)
    picture = dye + haze + log_uniform(rng, 0.02, 0.5) * slide.texture(0.15) + rng.uniform(0.3, 2.5) * slide.debris()
    return np.minimum(picture, rng.uniform(1.2, 5))[None]


def counterstained(slide: Slide) -> np.ndarray:
    """Cytoplasm or membranes in one channel, and nuclei in another."""
    nuclei = slide.nuclei()
    cells = walls(slide)[0] if slide.labels.all() or slide.rng.random() < 0.4 else fluorescence(slide)[0]
    cells *= 1 - slide.rng.uniform(0, 0.7) * nuclei
    return np.stack([cells, nuclei * slide.per_object(0.25) * slide.texture(0.2) + 0.05])


def walls(slide: Slide) -> np.ndarray:
    """Bright outlines that fade in places, around insides of unequal shade with vesicles."""
    rng = slide.rng
    strength = np.clip(1 + rng.uniform(0.1, 0.5) * slide.noise(2, 10), 0.1, None)
    membrane = slide.outline(log_uniform(rng, 0.7, max(slide.radius / 4, 1))) * strength
    cytoplasm = log_uniform(rng, 0.08, 1) * slide.per_object(rng.uniform(0.05, 0.35)) * slide.texture(0.25)
    cytoplasm *= 1 - rng.choice([0, 0, rng.uniform(-1, 1)]) * slide.nuclei()
    vesicles = rng.uniform(0, 1) * slide.spots(rng.uniform(0.7, 2), rng.uniform(1.6, 3.2))
    mottle = rng.uniform(0, 0.45) * np.abs(slide.noise(1, max(slide.radius / 4, 1.5))) * slide.labels.all()
    return (membrane + cytoplasm + vesicles + mottle + 0.05)[None]


def dark_walls(slide: Slide) -> np.ndarray:
    """The same in reflected or transmitted light, with weak contrast."""
    return np.exp(-log_uniform(slide.rng, 0.15, 1.2) * walls(slide))


def phase_contrast(slide: Slide) -> np.ndarray:
    """Dark objects with a bright halo, which also lightens the middle of large ones and of colonies."""
    rng = slide.rng
    phase = slide.dome(log_uniform(rng, 1, 2.5)) * slide.per_object(rng.uniform(0.02, 0.2)) * slide.texture(0.12)
    phase *= 1 - rng.choice([0, rng.uniform(-0.5, 0.7)]) * slide.spots(slide.radius / 5, rng.uniform(1, 2.2))
    phase += rng.uniform(0.2, 1) * slide.debris()
    halo = rng.uniform(0.4, 1.25) * _blur(phase, slide.radius * log_uniform(rng, 0.5, 3))
    return np.exp(rng.uniform(0.3, 1.3) * (halo - phase) + rng.uniform(0, 0.02) * slide.noise(1, 6))[None]


def relief(slide: Slide) -> np.ndarray:
    """Differential interference contrast: the slope of the thickness along one direction."""
    rng = slide.rng
    slopes, angle = np.gradient(_optical_path(slide)), rng.uniform(0, 2 * np.pi)
    slope = np.cos(angle) * slopes[0] + np.sin(angle) * slopes[1]
    shade = rng.uniform(0, 0.4) * slide.outline(1) + rng.uniform(-0.1, 0.2) * slide.inside
    return np.exp(rng.uniform(0.1, 0.5) * (slope / max(np.abs(slope).max(), 0.1) * 1.5 - shade))[None]


def bright_field(slide: Slide) -> np.ndarray:
    """Nearly clear objects out of focus, with a dark and a bright fringe."""
    rng = slide.rng
    path = _optical_path(slide)
    fringes = ndimage.gaussian_laplace(path, rng.uniform(0.8, max(slide.radius / 6, 1.2)))
    fringes *= rng.choice([-1, 1]) / max(np.abs(fringes).max(), 0.02)
    absorbed = rng.uniform(0, 0.6) * slide.outline(rng.uniform(0.7, 1.5)) + rng.uniform(0, 0.5) * path
    return np.exp(rng.uniform(0.15, 0.6) * (fringes - absorbed))[None]


def histology(slide: Slide) -> np.ndarray:
    """Red, green and blue of haematoxylin, or sometimes DAB, in fibrous eosin with gaps and blood cells."""
    rng = slide.rng
    chromatin = slide.per_object(rng.uniform(0.1, 0.4)) * slide.dome(log_uniform(rng, 2, 8)) * slide.texture(0.3)
    # In some nuclei the chromatin lies along the envelope and in clumps, around a pale middle.
    is_open = slide.per_object(1) > log_uniform(rng, 0.5, 6)
    clumps = slide.outline(rng.uniform(1, 2)) + slide.spots(slide.radius / 8, 1.2)
    chromatin *= np.where(is_open, rng.uniform(0.35, 0.7) + 0.6 * clumps, 1)
    stroma = np.exp(rng.uniform(0.1, 0.4) * slide.fibres()) * slide.texture(0.3)
    stroma *= 1 - slide.spots(rng.uniform(1.5, 10), rng.uniform(0.4, 2.5))
    cytoplasm = 1 + rng.uniform(-0.9, 1.5) * _blur(slide.inside, slide.radius / 2)
    blood = rng.choice([0, rng.uniform(0.5, 1.5)]) * slide.spots(slide.radius / 2.5, rng.uniform(1.6, 2.6))
    outside = 1 - 0.7 * slide.inside
    nuclear = rng.uniform(0.6, 1.6) * (chromatin + outside * (rng.uniform(0.03, 0.3) * stroma + 0.6 * slide.debris()))
    counter = outside * (rng.uniform(0.1, 0.8) * stroma * cytoplasm + blood * (1 - slide.inside))
    # Optical densities of Ruifrok and Johnston (2001).
    densities = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]]) + rng.uniform(0, 0.2, (3, 3))
    brown = (slide.per_object(1) > 1) * (rng.random() < 0.2)
    return np.exp(-np.tensordot(densities.T, [nuclear * (1 - brown), counter, nuclear * brown], 1))


def electron(slide: Slide) -> np.ndarray:
    """Dark, striped or grainy organelles among membranes, vesicles and granules, which are not objects."""
    rng = slide.rng
    cells = Slide(rng, shapes.mosaic(rng, slide.shape, min(slide.radius * rng.uniform(3, 9), 90)))
    clutter = rng.uniform(0.3, 1.1) * cells.outline(rng.uniform(0.7, 1.8)) * slide.texture(0.3)
    tubules = np.exp(-((slide.noise(2, 7) / 0.25) ** 2)) * slide.spots(8, rng.uniform(0, 1.5))
    vesicles = slide.spots(rng.uniform(0.8, 1.8), 0.7) * slide.spots(10, rng.uniform(0.3, 1.5))
    clutter = np.maximum.reduce([clutter, rng.uniform(0.3, 0.9) * tubules, rng.uniform(0.3, 0.9) * vesicles])
    clutter += rng.uniform(0.05, 0.25) * cells.per_object(0.5) + rng.uniform(0.3, 1) * slide.debris()
    cristae = np.tanh(2 * (slide.fibres() if rng.random() < 0.6 else slide.noise(0.8, 2)))
    organelles = rng.uniform(0.45, 0.95) * slide.per_object(0.12) * (1 + rng.uniform(0.05, 0.4) * cristae)
    density = np.where(slide.labels > 0, organelles, clutter)
    density = np.maximum(density, rng.uniform(0.4, 1.1) * slide.outline(rng.uniform(0.8, 1.6)))
    return np.exp(-density + rng.uniform(0.02, 0.1) * slide.noise(0.6, 1.2))[None]


_Shapes = Callable[[np.random.Generator, Shape, float], np.ndarray]

#: The kinds of picture: their objects, their modality, and how often they are drawn.
KINDS: tuple[tuple[_Shapes, Callable[[Slide], np.ndarray], float], ...] = (
    (shapes.ovals, fluorescence, 10),
    (shapes.ovals, histology, 9),
    (shapes.ovals, walls, 1),
    (shapes.ovals, relief, 2),
    (shapes.ovals, electron, 5),
    (shapes.budding, bright_field, 4),
    (shapes.budding, phase_contrast, 3),
    (shapes.budding, relief, 2),
    (shapes.budding, walls, 1),
    (shapes.spread_cells, fluorescence, 2),
    (shapes.spread_cells, counterstained, 2),
    (shapes.spread_cells, phase_contrast, 2),
    (shapes.spread_cells, histology, 2),
    (shapes.spread_cells, electron, 7),
    (shapes.rods, phase_contrast, 12),
    (shapes.rods, fluorescence, 4),
    (shapes.rods, bright_field, 2),
    (shapes.rods, relief, 1),
    (shapes.rods, walls, 2),
    (shapes.mosaic, walls, 8),
    (shapes.mosaic, dark_walls, 10),
    (shapes.mosaic, counterstained, 2),
)
_EMPTY_SHARE = 0.03


def random_picture(rng: np.random.Generator, shape: Shape, diameter: float) -> tuple[np.ndarray, np.ndarray]:
    """A picture of any of the `KINDS`, or an empty field, with objects of about `diameter` pixels.

    Returns float32 raw (channels, y, x), scaled to about 0-1 as a network reads it, and int32 labels (y, x).
    """
    if rng.random() < _EMPTY_SHARE:
        slide = Slide(rng, np.zeros(shape, np.int32))
        level = rng.uniform(0, 0.9) + rng.uniform(0, 0.05) * slide.noise(25, 60)
        return (level + log_uniform(rng, 0.004, 0.1) * slide.noise(0.3, 1))[None].astype(np.float32), slide.labels
    shares = np.array([share for _, _, share in KINDS])
    objects, modality, _ = KINDS[rng.choice(len(KINDS), p=shares / shares.sum())]
    slide = Slide(rng, objects(rng, shape, diameter))
    return _recorded(slide, modality(slide)), slide.labels


def _recorded(slide: Slide, light: np.ndarray) -> np.ndarray:
    """`light`, (channels, y, x), with blur, uneven illumination and noise, scaled by its percentiles."""
    rng = slide.rng
    sigma = log_uniform(rng, 0.5, np.clip(slide.radius / 4, 0.8, 2.5))
    light = ndimage.gaussian_filter(light, (0, sigma, sigma))
    unevenness = min(float(light.std() / light.mean()), 0.3) * rng.uniform(0, 1.2) ** 2
    light *= np.exp(unevenness * slide.noise(25, 60))
    black, white = np.percentile(light[:, ::2, ::2], (1, 99.8), axis=(1, 2), keepdims=True)
    raw = (light - black) / np.maximum(white - black, 1e-3)
    grain = np.array([slide.noise(0.3, 1.2) for _ in raw])
    raw += log_uniform(rng, 0.008, 0.13) * grain * np.sqrt(np.clip(raw, 0, 1) + 0.3)
    return raw.astype(np.float32)


def _optical_path(slide: Slide) -> np.ndarray:
    """The thickness of clear objects, with their granules and some dirt."""
    rng = slide.rng
    path = slide.dome(log_uniform(rng, 1, 3)) * slide.per_object(0.15) * slide.texture(0.07)
    path *= 1 + rng.uniform(-0.3, 0.3) * slide.spots(slide.radius / 6, rng.uniform(1, 2.2))
    return _blur(path + 0.4 * slide.debris(), 0.7)


def _blur(picture: np.ndarray, sigma: float) -> np.ndarray:
    return ndimage.gaussian_filter(picture, sigma, truncate=3)
