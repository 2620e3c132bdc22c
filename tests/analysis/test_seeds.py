import numpy as np
import pytest
from fake_results import confirm, fake_result, read_all, same_objects
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import affseg
from affseg.analysis.correcting import edits
from affseg.analysis.correcting.corrections import Corrections
from affseg.analysis.correcting.journal import Verdict
from affseg.analysis.correcting.seeds import one_cell_per_nucleus
from affseg.store.opening import as_labels


def strips(ids):
    return np.kron([ids], np.ones((10, 10), int))


def nuclei_at(columns, like):
    nuclei = np.zeros(like.shape, np.uint16)
    for label, column in enumerate(columns, 1):
        nuclei[4:6, column : column + 2] = 7 * label
    return nuclei


def seeded(result, nuclei, folder=None):
    corrections = Corrections(result, folder)
    corrections.apply(one_cell_per_nucleus(corrections.current, as_labels(nuclei, like=result.image)))
    return corrections


def test_a_cell_with_two_nuclei_is_split_at_its_weakest_contact_and_a_right_one_is_left_alone():
    fragments = strips([1, 2, 3, 4, 5])
    result = fake_result(fragments, [0, 1, 1, 1, 1, 2], seen=strips([1, 2, 2, 2, 3]))
    after = seeded(result, nuclei_at([4, 34, 44], fragments)).current
    assert same_objects(read_all(after), strips([1, 2, 2, 2, 3]))
    assert after.verdicts == {1: Verdict.KEPT, 3: Verdict.KEPT}


def test_a_fragment_with_two_nuclei_is_cut_midway_and_its_neighbours_follow_their_side(tmp_path):
    fragments = strips([2, 1, 1, 1, 3])
    result = fake_result(fragments, [0, 1, 1, 1], seen=fragments > 0)
    corrections = seeded(result, nuclei_at([12, 26], fragments), tmp_path / "corrections")
    assert same_objects(read_all(corrections.current), strips([1, 1, 2, 2, 2]))
    assert np.array_equal(
        read_all(Corrections(result, tmp_path / "corrections").current), read_all(corrections.current)
    )
    corrections.undo()
    assert (read_all(corrections.current) == 1).all()


def test_a_cell_without_a_nucleus_joins_across_a_doubtful_boundary_and_goes_behind_a_clear_one():
    fragments = strips([1, 2, 3])
    result = fake_result(fragments, seen=strips([1, 1, 2]), strength=0.4)
    after = seeded(result, nuclei_at([4], fragments)).current
    assert np.array_equal(read_all(after), strips([1, 1, 0]))
    assert not after.with_verdict(Verdict.DELETED, Verdict.CORRECTED)


def test_a_nucleus_heals_a_cut_through_itself_and_brings_back_a_dropped_cell():
    fragments = strips([1, 2, 3, 4, 5])
    result = fake_result(fragments, [0, 1, 2, 0, 0, 0], seen=strips([1, 2, 3, 3, 4]))
    assert same_objects(read_all(seeded(result, nuclei_at([9, 24], fragments)).current), strips([1, 1, 2, 2, 0]))


def test_a_nucleus_over_many_dropped_fragments_gets_them_all():
    fragments = strips([1, 2, 3, 4, 5, 6])
    nuclei = np.zeros_like(fragments)
    nuclei[4:6, :50] = 1
    after = seeded(fake_result(fragments, [0] * 7), nuclei).current
    assert same_objects(read_all(after), strips([1, 1, 1, 1, 1, 0]))


def test_what_the_user_has_decided_stays():
    fragments = strips([1, 2, 3, 4])
    corrections = Corrections(fake_result(fragments))
    corrections.apply(confirm(corrections.current, [1, 2]))
    corrections.apply(edits.delete(corrections.current, [3]))
    with pytest.raises(affseg.InputError, match="one nucleus already"):
        one_cell_per_nucleus(corrections.current, as_labels(nuclei_at([1, 6, 24, 34], fragments)))
    with pytest.raises(affseg.InputError, match="No nucleus"):
        one_cell_per_nucleus(corrections.current, as_labels(nuclei_at([], fragments)))


@settings(max_examples=20)
@given(st.integers(0, 1000), st.sampled_from([(1, 30, 30), (2, 24, 24), (1, 6, 16, 16)]))
def test_afterwards_each_cell_of_any_segmentation_has_one_nucleus(seed, shape):
    rng = np.random.default_rng(seed)
    fragments, nuclei = np.zeros((2, *shape), np.int64)
    for sample, (picture, dots) in enumerate(zip(fragments, nuclei, strict=True)):
        picture.flat[rng.choice(picture.size, 12, replace=False)] = 12 * sample + np.arange(1, 13)
        picture[:] = picture[tuple(ndimage.distance_transform_edt(picture == 0, None, False, True))]
        dots.flat[rng.choice(picture.size, 7, replace=False)] = np.arange(1, 8)
    lut = np.append(0, rng.integers(1, 6, 12 * len(fragments)) + 5 * (np.arange(12 * len(fragments)) // 12))
    if len(fragments) == 1:
        fragments, nuclei = fragments[0], nuclei[0]
    result = fake_result(fragments, lut, seen=lut[fragments] % 3, samples=shape[0] > 1)
    after = seeded(result, nuclei).current
    cells = read_all(after)
    assert sorted(cells[nuclei > 0]) == sorted(set(cells.ravel()) - {0})
    assert np.array_equal(np.bincount(cells.ravel().astype(int), minlength=len(after.sizes))[1:], after.sizes[1:])
