"""Flat label images of many shapes, for training the general model.

Each function gives int32 labels (y, x) with 0 for the background. `diameter` is roughly that of a disc with the median
object's area, in pixels. All else, such as crowding and elongation, is drawn anew for each picture.
"""

import numpy as np
from scipy import ndimage

from affseg.geometry import Box, Shape
from affseg.simulation.imaging import log_uniform, smooth_noise


def ovals(rng: np.random.Generator, shape: Shape, diameter: float) -> np.ndarray:
    """Round to oval objects, such as nuclei, from scattered to crowded."""
    centres, radii = _discs(rng, shape, diameter, cover=log_uniform(rng, 0.1, 0.8), spread=rng.uniform(0.05, 0.3))
    return _blobs(rng, shape, centres, radii, elongation=rng.uniform(1.1, 2.2), lobes=rng.uniform(0.01, 0.07))


def budding(rng: np.random.Generator, shape: Shape, diameter: float) -> np.ndarray:
    """Clusters of smooth cells, as of yeast. A bud is an object of its own."""
    cover = log_uniform(rng, 0.15, 0.8)
    centres, radii = _discs(rng, shape, diameter, cover=cover, spread=0.12, clustered=0.93, buds=0.3)
    return _blobs(rng, shape, centres, radii, elongation=rng.uniform(1.1, 1.5), lobes=0.01)


def spread_cells(rng: np.random.Generator, shape: Shape, diameter: float) -> np.ndarray:
    """Long and lobed objects, such as adherent cells or the sections of organelles."""
    centres, radii = _discs(rng, shape, diameter, cover=log_uniform(rng, 0.1, 0.6), spread=rng.uniform(0.15, 0.4))
    return _blobs(rng, shape, centres, radii, elongation=rng.uniform(1.8, 4.5), lobes=rng.uniform(0.02, 0.16))


def rods(rng: np.random.Generator, shape: Shape, diameter: float) -> np.ndarray:
    """Colonies of rods and filaments, which lie side by side and end to end."""
    aspect = log_uniform(rng, 2, 8)
    width = max(diameter / np.sqrt(1.2 * aspect), 4.5)
    spacing, length_spread = width * rng.uniform(0.9, 1.15), rng.uniform(0.15, 0.6)
    disorder, bending, scattered = rng.uniform(0.03, 0.3), rng.uniform(0, 0.12) / width, log_uniform(rng, 0.003, 0.3)
    midlines, is_taken = np.zeros(shape, np.int32), np.zeros(shape, bool)
    # Places beside and behind the rods so far, each with the direction there. Points are y + ix.
    openings: list[tuple[complex, float]] = []
    area_left, number = log_uniform(rng, 0.2, 1.2) * midlines.size, 0
    for _ in range(round(8 * midlines.size / (aspect * width**2))):
        if not openings or rng.random() < scattered:
            start, angle = complex(*rng.uniform(0, shape)), rng.uniform(0, np.pi)
        else:
            start, angle = openings.pop(rng.integers(min(len(openings), 30)))
        length = (aspect - 1) * width * rng.lognormal(0, length_spread)
        line = _free_arc(is_taken, start, angle + rng.normal(0, disorder), rng.normal(0, bending), length)
        if len(line) < max(0.6 * width, 0.3 * length):
            continue
        number += 1
        midlines[line.real.astype(int), line.imag.astype(int)] = number
        _block_around(is_taken, line, 0.9 * spacing)
        for at, outwards in ((1, -1), (len(line) // 2, 0), (len(line) - 1, 1)):
            along = line[at] - line[at - 1]
            steps = [1j, -1j, outwards] if outwards else [1j, -1j]
            openings += [(line[at] + (spacing + 1) * step * along, float(np.angle(along))) for step in steps]
        if (area_left := area_left - (len(line) + width) * width) < 0:
            break
    distance, nearest = ndimage.distance_transform_edt(midlines == 0, return_indices=True)
    labels = midlines[tuple(nearest)]
    return labels * (distance < rng.normal(0.54, 0.025, number + 1)[labels] * width)


def mosaic(rng: np.random.Generator, shape: Shape, diameter: float) -> np.ndarray:
    """Cells that fill the picture, from a honeycomb to an irregular and wavy pavement."""
    margin = round(diameter)
    canvas = np.add(shape, 2 * margin)
    reach = round(canvas.max() / diameter * 1.3)
    rows, columns = np.mgrid[-reach:reach, -reach:reach].reshape(2, -1)
    jitter = rng.uniform(0.08, 0.35) * (rng.standard_normal(len(rows)) + 1j * rng.standard_normal(len(rows)))
    points = (columns + rows % 2 / 2 + 0.866j * rows + jitter) * diameter * 0.92 * np.exp(1j * rng.uniform(0, np.pi))
    centres = np.column_stack([points.real, points.imag]) + canvas / 2
    is_kept = ((centres >= 0) & (centres < canvas)).all(1) & (rng.random(len(centres)) > rng.uniform(0, 0.25))
    seeds = np.zeros(canvas, np.int32)
    seeds[tuple(centres[is_kept].astype(int).T)] = np.arange(1, is_kept.sum() + 1)
    nearest = ndimage.distance_transform_edt(seeds == 0, (1, log_uniform(rng, 1, 1.5)), False, True)
    places = np.indices(shape, float) + margin
    for sigma, most in ((1.5 * diameter, 0.45 * diameter), (diameter / 6, 0.07 * diameter)):
        places += most * rng.random() ** 2 * np.array([smooth_noise(rng, shape, sigma) for _ in shape])
    return ndimage.map_coordinates(seeds[tuple(nearest)], places, order=0, mode="nearest")


def _discs(
    rng: np.random.Generator,
    shape: Shape,
    diameter: float,
    *,
    cover: float,
    spread: float,
    clustered: float | None = None,
    buds: float = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Centres, as y + ix, and radii of discs that hardly overlap. The `clustered` share is put against another."""
    count = max(round(cover * np.prod(shape) / (np.pi * diameter**2 / 4)), 2)
    clustered = rng.uniform(0, 0.7) if clustered is None else clustered
    closest = rng.uniform(0.75, 1)
    centres, radii, placed = np.zeros(count, complex), np.zeros(count), 0
    for _ in range(5 * count):
        radius = diameter / 2 * (rng.uniform(0.35, 0.7) if rng.random() < buds else rng.lognormal(0, spread))
        centre = complex(rng.uniform(0, shape[0]), rng.uniform(0, shape[1]))
        if placed and rng.random() < clustered:
            other = rng.integers(placed)
            centre = centres[other] + 1.01 * closest * (radii[other] + radius) * np.exp(2j * np.pi * rng.random())
        if (np.abs(centres[:placed] - centre) >= closest * (radii[:placed] + radius)).all():
            centres[placed], radii[placed] = centre, radius
            if (placed := placed + 1) == count:
                break
    return centres[:placed], radii[:placed]


def _blobs(
    rng: np.random.Generator, shape: Shape, centres: np.ndarray, radii: np.ndarray, *, elongation: float, lobes: float
) -> np.ndarray:
    """Bent ellipses with wavy outlines, which flatten against each other where they would overlap."""
    labels, depth = np.zeros(shape, np.int32), np.ones(shape)
    points = np.arange(shape[0])[:, None] + 1j * np.arange(shape[1])
    scale = float(np.median(radii))
    points += 2 * lobes * scale * (smooth_noise(rng, shape, scale / 2.5) + 1j * smooth_noise(rng, shape, scale / 2.5))
    for number, (centre, radius) in enumerate(zip(centres, radii, strict=True), 1):
        stretch = np.sqrt(rng.uniform(1, elongation))
        box = Box.around((centre.real, centre.imag), (round(3 * radius * stretch) + 2,) * 2) & Box.of_shape(shape)
        if not box.size:
            continue
        turned = (points[box.slices] - centre) * (np.exp(1j * rng.uniform(0, np.pi)) / radius)
        along = turned.real / stretch
        distance = np.hypot(along, turned.imag * stretch + rng.normal(0, 0.3 * (stretch - 1)) * along**2)
        own = distance < depth[box.slices]
        labels[box.slices][own], depth[box.slices][own] = number, distance[own]
    return labels


def _free_arc(is_taken: np.ndarray, start: complex, angle: float, curvature: float, length: float) -> np.ndarray:
    """Points a pixel apart, as y + ix, on an arc through `start`: up to `length` of them, as far as there is room."""
    reach = int(length) + 2
    line = np.cumsum(np.exp(1j * (angle + np.clip(curvature * np.arange(-reach, reach + 1), -1.2, 1.2))))
    line += start - line[reach]
    rows, columns = line.real.clip(0, is_taken.shape[0] - 1), line.imag.clip(0, is_taken.shape[1] - 1)
    is_blocked = is_taken[rows.astype(int), columns.astype(int)] | (rows != line.real) | (columns != line.imag)
    is_blocked[[0, -1]] = True
    behind, ahead = int(is_blocked[reach::-1].argmax()), int(is_blocked[reach:].argmax())
    # The rod is pushed against the nearer obstacle.
    if behind <= ahead:
        return line[reach - behind + 1 : reach + ahead][:reach]
    return line[reach - behind + 1 : reach + ahead][-reach:]


def _block_around(is_taken: np.ndarray, line: np.ndarray, radius: float) -> None:
    reach = int(radius)
    offsets = np.argwhere(np.hypot(*np.ogrid[-reach : reach + 1, -reach : reach + 1]) <= radius) - reach
    points = np.append(line[::3], line[-1])[:, None]
    rows = (points.real.astype(int) + offsets[:, 0]).clip(0, is_taken.shape[0] - 1)
    columns = (points.imag.astype(int) + offsets[:, 1]).clip(0, is_taken.shape[1] - 1)
    is_taken[rows, columns] = True
