"""Labels with mistakes that were made on purpose."""

import numpy as np
from scipy import ndimage
from skimage.measure import regionprops


def with_mistakes(truth, seed):
    """`truth` with one object left out, one merged with its nearest neighbour and one cut in two; and their masks."""
    labels, objects = truth.copy(), regionprops(truth)
    typical = np.median([each.area for each in objects])
    whole = [each for each in objects if each.area >= 0.7 * typical]
    first, second, third = (whole[n] for n in np.random.default_rng(seed).permutation(len(whole))[:3])
    others = [each for each in whole if each.label not in (first.label, second.label, third.label)]
    distance = ndimage.distance_transform_edt(truth != second.label)
    neighbour = min(others, key=lambda each: distance[truth == each.label].min())
    labels[truth == first.label] = 0
    labels[truth == neighbour.label] = second.label
    labels[(truth == third.label) & (np.arange(truth.shape[-1]) > third.centroid[-1])] = truth.max() + 1
    return labels, {"left out": truth == first.label, "merged": labels == second.label, "cut": truth == third.label}


def mistakes_among(voxels, mistakes):
    """The names of the mistakes that any of the `voxels` lies on, or within two voxels of."""
    grown = {name: ndimage.binary_dilation(mask, iterations=2) for name, mask in mistakes.items()}
    return [name for name, mask in grown.items() if any(mask[voxel] for voxel in voxels)]
