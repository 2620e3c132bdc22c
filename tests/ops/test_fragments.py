import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.measure import label

from affseg.ops.affinities import affinities, grow_boundaries
from affseg.ops.fragments import (
    FragmentGraph,
    agglomerate,
    insideness,
    make_fragments,
    score_edges,
    without_faint_islands,
)
from affseg.ops.metrics import Overlaps, score

from helpers import cells, nuclei

OFFSETS = {
    2: ((-1, 0), (0, -1), (-4, 0), (0, -4)),
    3: ((-1, 0, 0), (0, -1, 0), (0, 0, -1), (-2, 0, 0), (0, -4, 0), (0, 0, -4)),
}
SEEDINGS = pytest.mark.parametrize("seeding", ["distance", "mutex"])


def perfect(labels, offsets):
    return affinities(torch.from_numpy(labels.astype(np.int32))[None], offsets)[0].numpy().astype(np.float32)


def objects_of(values, offsets, foreground, **options):
    fragments = make_fragments(values, offsets, foreground, **options)
    graph = FragmentGraph(np.bincount(fragments.ravel().astype(int)), score_edges(fragments, values, offsets))
    return agglomerate(graph, 0.5, 0, keep_small=False)[fragments]


@pytest.mark.parametrize("specimen", [cells, nuclei])
def test_perfect_affinities_give_back_the_connected_pieces(specimen):
    pieces = label(specimen().labels, connectivity=1)
    pieces[(np.bincount(pieces.ravel()) < 4)[pieces]] = 0
    offsets = OFFSETS[pieces.ndim]
    found = objects_of(perfect(pieces, offsets), offsets, pieces > 0, seeding="mutex")
    assert len(np.unique(found)) == len(np.unique(pieces)) > 20
    np.testing.assert_array_equal(label(found, connectivity=1), label(pieces, connectivity=1))


@SEEDINGS
@pytest.mark.parametrize("specimen", [cells, nuclei])
def test_the_training_targets_give_back_the_objects_with_their_boundaries_grown_back(specimen, seeding):
    labels = label(specimen().labels, connectivity=1).astype(np.int32)
    offsets, eroded = OFFSETS[labels.ndim], grow_boundaries(torch.from_numpy(labels)[None], 1, in_plane=True)[0]
    found = objects_of(perfect(eroded.numpy(), offsets), offsets, labels > 0, seeding=seeding, by_plane=True)
    scores = score([Overlaps.count(labels, found)])
    assert scores.rand_error < 0.03
    assert scores.ap50 > 0.8


@SEEDINGS
@given(seed=st.integers(0, 999), shape=st.lists(st.integers(1, 14), min_size=2, max_size=3), by_plane=st.booleans())
def test_fragments_are_connected_and_cover_exactly_the_foreground(seeding, seed, shape, by_plane):
    rng, offsets = np.random.default_rng(seed), OFFSETS[len(shape)]
    values = rng.random((len(offsets), *shape), np.float32) ** 0.3
    foreground = rng.random(shape) < rng.choice([0, 0.5, 0.9, 1])
    fragments = make_fragments(values, offsets, foreground, seeding=seeding, by_plane=by_plane)
    np.testing.assert_array_equal(fragments > 0, foreground)
    assert fragments.max() == len(np.unique(fragments[foreground])) == label(fragments, connectivity=1).max()
    if by_plane and len(shape) == 3:
        assert all(z.stop - z.start == 1 for z, _, _ in ndimage.find_objects(fragments.astype(int)))


def test_a_neck_is_cut_even_where_the_affinities_do_not_show_it():
    y, x = np.indices((30, 50))
    left, right = (np.hypot(y - 15, x - centre) < 10 for centre in (16, 33))
    fragments = make_fragments(perfect(left | right, OFFSETS[2]), OFFSETS[2], left | right)
    assert np.unique(fragments[left & ~right]).tolist() == [1]
    assert np.unique(fragments[right & ~left]).tolist() == [2]


def test_insideness_is_the_mean_of_the_edges_that_meet_a_voxel():
    values = np.random.default_rng(0).random((6, 3, 4, 5), np.float32)
    in_plane = [values[1, 1, 2, 2], values[1, 1, 3, 2], values[2, 1, 2, 2], values[2, 1, 2, 3]]
    assert insideness(values, OFFSETS[3], in_plane=True)[1, 2, 2] == pytest.approx(np.mean(in_plane))
    at_corner = [values[0, 1, 0, 4], values[1, 0, 1, 4], values[2, 0, 0, 4]]
    assert insideness(values, OFFSETS[3], in_plane=False)[0, 0, 4] == pytest.approx(np.mean(at_corner))


def test_an_island_stays_whole_if_any_of_it_is_certain_and_goes_otherwise():
    labels = np.zeros((12, 30), int)
    labels[2:10, 2:14], labels[2:10, 18:28] = 1, 2
    values = 0.6 * perfect(labels, OFFSETS[2])
    values[:, 4:8, 3:7] = 0.9
    for least, kept in ((0.5, [1, 2]), (0.7, [1]), (0.95, [])):
        np.testing.assert_array_equal(
            without_faint_islands(labels > 0, values, OFFSETS[2], least), np.isin(labels, kept)
        )
