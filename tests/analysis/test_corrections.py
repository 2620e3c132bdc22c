import contextlib
import itertools
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from fake_results import ball, confirm, fake_result, read_all, same_objects, save_segmentation
from faults import disk
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from affseg import InputError
from affseg.analysis.correcting import edits, holes, seeded
from affseg.analysis.correcting.corrections import Corrections
from affseg.analysis.correcting.journal import Filters
from affseg.geometry import Box


def mosaic(rng, shape, samples=False):
    """Random fragments with some background between them, in random objects."""
    pictures = []
    for _ in range(1 + samples):
        seeds = np.zeros(shape, int)
        seeds.flat[rng.choice(seeds.size, 14, replace=False)] = np.arange(14) + 1
        cells = seeds[tuple(ndimage.distance_transform_edt(seeds == 0, return_indices=True)[1])]
        pictures.append(np.where(cells > 12, 0, cells + 12 * len(pictures)))
    table = np.concatenate([[0], *(rng.integers(1, 8, 12) + 7 * n for n in range(len(pictures)))])
    return fake_result(np.stack(pictures) if samples else pictures[0], table, samples=samples)


def random_edit(rng, corrected):
    """An edit, and the labels of its sample that plain numpy says it gives (None where that is not so easily said)."""
    sample = int(rng.integers(corrected.objects.samples))
    labels = corrected.objects.read(None, sample)
    names, shape = np.unique(labels[labels > 0]).tolist(), labels.shape
    kind = rng.choice(["merge", "delete", "confirm", "paint", "new", "erase", "split", "fill", "filter", "over"])
    first, second = rng.choice(names or [1], 2).tolist()
    mask = ball(shape, rng.integers(shape), rng.uniform(1, 6))
    if kind in ("paint", "new", "erase"):
        name = {"paint": first, "new": None, "erase": 0}[kind]
        expected = np.where(mask, corrected.unused_id if name is None else name, labels)
        return edits.paint(corrected, name, mask, corrected.box, sample), sample, expected
    if kind == "split" and names:
        points = rng.choice(np.argwhere(labels == first), rng.integers(2, 5)).tolist()
        return seeded.split(corrected, sample, points), sample, None
    make, expected = {
        "merge": (lambda: edits.merge(corrected, [first, second]), np.where(labels == second, first, labels)),
        "delete": (lambda: edits.delete(corrected, [first]), np.where(labels == first, 0, labels)),
        "confirm": (lambda: confirm(corrected, [first]), labels),
        "fill": (lambda: holes.fill_holes(corrected), None),
        "filter": (
            lambda: edits.set_filters(Filters(smallest=rng.integers(2) * 60, at_border=rng.random() < 0.2)),
            None,
        ),
    }.get(kind, (edits.discard_all, corrected.segmentation.objects.read(None, sample)))
    return make(), sample, expected


def check_bookkeeping(corrected):
    labels = read_all(corrected)
    counted = np.bincount(labels.ravel(), minlength=len(corrected.sizes))
    np.testing.assert_array_equal(corrected.sizes[1:], counted[1:])
    for name in np.flatnonzero(corrected.sizes):
        sample, box = corrected.locate(name)
        assert (corrected.objects.read(box, sample) == name).sum() == counted[name]


@settings(max_examples=16)
@given(st.integers(0, 10**6), st.sampled_from([((26, 31), False), ((7, 12, 13), False), ((20, 17), True)]))
def test_any_sequence_of_edits_does_what_numpy_does_and_is_undone_exactly(tmp_path_factory, seed, layout):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("result") / "corrections"
    result = mosaic(rng, *layout)
    corrections = Corrections(result, folder)
    history = [read_all(corrections.current)]
    np.testing.assert_array_equal(history[0], result.objects.stored.array[...])
    for _ in range(18):
        before = corrections.current
        if rng.random() < 0.15 and corrections.undo():
            history.pop()
            continue
        with contextlib.suppress(InputError):
            edit, sample, expected = random_edit(rng, before)
            corrections.apply(edit)
            history.append(read_all(corrected := corrections.current))
            check_bookkeeping(corrected)
            if expected is not None and corrected.filters == before.filters == Filters():
                np.testing.assert_array_equal(corrected.objects.read(None, sample), expected)
            changed = corrected.fragments.read(None, sample) != before.fragments.read(None, sample)
            for _, box in corrected.patched_since(before):
                changed[box.slices] = False
            assert not changed.any()

    reopened = Corrections(result, folder)
    for labels in reversed(history):
        np.testing.assert_array_equal(read_all(reopened.current), labels)
        reopened.undo()
    np.testing.assert_array_equal(read_all(Corrections(result, folder).current), history[0])
    for labels in history[1:]:
        reopened.redo()
        np.testing.assert_array_equal(read_all(reopened.current), labels)


def stripes(table):
    return fake_result(np.repeat(np.arange(len(table)), 4)[None].repeat(9, 0), table)


def test_merging_deleting_filtering_and_undoing_read_no_voxel(tmp_path):
    class Unreadable:
        shape, ndim, dtype = (9, 20), 2, np.dtype(np.uint64)

    result = stripes([0, 1, 2, 3, 4])
    corrections = Corrections(replace(result, fragments=replace(result.fragments, array=Unreadable())), tmp_path / "c")
    corrections.apply(edits.merge(corrections.current, [2, 1]))
    corrections.apply(edits.delete(corrections.current, [3]))
    corrections.apply(edits.set_filters(Filters(smallest=40)))
    assert corrections.current.lut.tolist() == [0, 2, 2, 0, 0]
    corrections.undo()
    assert corrections.current.lut.tolist() == [0, 2, 2, 0, 4]


def test_filters_hide_by_size_and_border_and_size_spares_what_was_confirmed():
    shape = (40, 60)
    spots = {1: ((0, 9), 5), 2: ((20, 9), 2), 3: ((20, 22), 2), 4: ((20, 45), 9), 5: ((31, 22), 5)}
    corrections = Corrections(fake_result(sum(name * ball(shape, *spot) for name, spot in spots.items())))
    corrections.apply(confirm(corrections.current, [3]))
    corrections.apply(edits.set_filters(Filters(smallest=20, largest=100, at_border=True)))
    assert np.unique(read_all(corrections.current)).tolist() == [0, 3, 5]
    assert (corrections.current.count, corrections.current.filtered) == (2, 3)
    with pytest.raises(InputError, match="below the smallest"):
        edits.set_filters(Filters(smallest=20, largest=10))


def test_the_slider_moves_all_but_the_corrected_objects_and_ids_stay_apart(tmp_path):
    result = stripes([0, 1, 2, 3, 4, 5, 6])
    corrections = Corrections(result, tmp_path / "c")
    corrections.apply(edits.merge(corrections.current, [2, 3]))
    corrections.set_segmentation(merged := replace(result, lut=np.array([0, 1, 1, 1, 2, 2, 2], np.uint32)))
    corrections.apply(confirm(corrections.current, [1]))
    table = corrections.current.lut.tolist()
    assert table[:4] == [0, 1, 2, 2]
    assert table[4] == table[5] == table[6] > 2
    assert Corrections(merged, tmp_path / "c").current.lut.tolist() == table
    corrections.undo()
    corrections.undo()
    assert same_objects(read_all(corrections.current), merged.objects.read())


@pytest.mark.parametrize("shape", [(40, 44), (6, 20, 22)])
def test_corrections_are_carried_into_another_segmentation_voxel_for_voxel(tmp_path, shape):
    rng = np.random.default_rng(3)
    old, result = Corrections(mosaic(rng, shape)), mosaic(rng, shape)
    first, second, third, *_ = np.flatnonzero(old.current.sizes).tolist()
    old.apply(edits.merge(old.current, [first, second]))
    old.apply(edits.delete(old.current, [third]))
    old.apply(edits.paint(old.current, None, ball(shape, np.floor_divide(shape, 2), 4), old.current.box, 0))
    before, added = read_all(old.current), old.current.unused_id - 1
    Corrections(result, tmp_path / "c").transfer_from(old.current)

    new = Corrections(result, tmp_path / "c")
    after = read_all(new.current)
    for name in (first, added):
        np.testing.assert_array_equal(after == name, before == name)
    assert not after[(old.current.segmentation.objects.read() == third) & (before == 0)].any()
    others = (after > 0) & ~np.isin(after, [first, added])
    assert others.any()
    assert same_objects(after * others, result.objects.read() * others)
    assert new.undo() is None
    check_bookkeeping(new.current)


def test_a_larger_outline_of_a_confirmed_object_leaves_no_ring():
    old = Corrections(fake_result(small := ball((30, 30), (15, 15), 8)))
    old.apply(confirm(old.current, [1]))
    new = Corrections(fake_result(ball((30, 30), (15, 15), 9.5)))
    new.transfer_from(old.current)
    np.testing.assert_array_equal(read_all(new.current), small)


def test_coarser_levels_show_the_patches_too():
    result = mosaic(np.random.default_rng(0), (37, 50))
    levels = [result.fragments.array[::step, ::step] for step in (2, 4)]
    corrections = Corrections(replace(result, fragments=replace(result.fragments, coarser_levels=levels)))
    corrections.apply(edits.paint(corrections.current, None, ball((37, 50), (20, 22), 9), Box.of_shape((37, 50)), 0))
    for step, level in zip((2, 4), corrections.current.objects.stored.coarser_levels, strict=True):
        np.testing.assert_array_equal(level[3:, 4:], read_all(corrections.current)[::step, ::step][3:, 4:])


def test_edits_outlive_a_process_that_ends_without_any_cleaning_up(tmp_path):
    result = save_segmentation(stripes([0, 1, 2, 3]), tmp_path / "result")
    script = """
import os, pathlib, sys, numpy
from affseg.analysis.correcting import corrections, edits
from affseg.inference.result import open_segmentation
from affseg.store.opening import as_image
folder = pathlib.Path(sys.argv[1])
made = corrections.Corrections(open_segmentation(folder, as_image(numpy.zeros((9, 16)))), folder / "c")
made.apply(edits.merge(made.current, [1, 3]))
os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", script, result.folder], check=False).returncode == 9
    assert Corrections(result, result.folder / "c").current.lut.tolist() == [0, 1, 2, 1]


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("corrections.json", "{", "damaged.*delete the folder"),
        ("corrections.json", "[1]", "damaged"),
        ("corrections.json", None, "missing"),
        ("edit-000001.json", {"fragments": [1, 99]}, "do not fit"),
        ("edit-000001.json", {"verdicts": {"1": "corrected", "4000000000": "kept"}}, "do not fit"),
        ("corrections.json", {"fragments_checksum": 1}, "do not fit"),
        ("corrections.json", {"format_version": 2, "more": 1}, "newer"),
    ],
)
def test_damaged_corrections_are_refused(tmp_path, name, change, complaint):
    corrections = Corrections(result := stripes([0, 1, 2, 3]), tmp_path / "c")
    corrections.apply(edits.merge(corrections.current, [1, 2]))
    corrections.apply(edits.delete(corrections.current, [3]))
    path = tmp_path / "c" / name
    if change is None:
        path.unlink()
    else:
        path.write_text(change if isinstance(change, str) else json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=complaint):
        Corrections(result, tmp_path / "c")


def three_edits(folder):
    """The result, and its labels before and after each of a merge, a stroke and a deletion."""
    corrections = Corrections(result := stripes([0, 1, 2, 3, 4]), folder)
    history = [read_all(corrections.current)]
    for gesture in (
        lambda corrected: edits.merge(corrected, [1, 2]),
        lambda corrected: edits.paint(corrected, None, ball((9, 20), (4, 12), 3), corrected.box, 0),
        lambda corrected: edits.delete(corrected, [4]),
    ):
        corrections.apply(gesture(corrections.current))
        history.append(read_all(corrections.current))
    return result, history


def test_an_edit_that_is_cut_off_at_any_byte_costs_only_itself_and_those_after_it(tmp_path):
    result, history = three_edits(tmp_path / "c")
    whole = (path := tmp_path / "c/edit-000002.json").read_bytes()
    bits = json.loads(whole)["patches"][0]["bits"].encode()
    others = [bytes(len(whole)), whole.replace(bits, bits[:-4]), whole.replace(bits, bits[:8] + b"AAAA" + bits[12:])]
    for content in [*(whole[:length] for length in range(len(whole))), *others]:
        path.write_bytes(content)
        corrections = Corrections(result, tmp_path / "c")
        assert "first 1 of 3" in corrections.damage
        np.testing.assert_array_equal(read_all(corrections.current), history[1])
    path.write_bytes(whole)
    (tmp_path / "c/edit-000002 (conflicted copy).json").write_bytes(whole)
    restored = Corrections(result, tmp_path / "c")
    assert restored.damage is None
    np.testing.assert_array_equal(read_all(restored.current), history[3])


@pytest.mark.parametrize("undoes", [False, True])
def test_work_goes_on_after_a_lost_edit_and_the_later_ones_are_kept_aside(tmp_path, undoes):
    result, _ = three_edits(folder := tmp_path / "c")
    (folder / "edit-000002.json").unlink()
    last, corrections = (folder / "edit-000003.json").read_bytes(), Corrections(result, folder)
    corrections.undo() if undoes else corrections.apply(edits.delete(corrections.current, [3]))
    reopened = Corrections(result, folder)
    assert (reopened.damage, reopened.current.lut.tolist()) == (None, [0, 1, 2, 3, 4] if undoes else [0, 1, 1, 0, 4])
    assert (folder / "passed-over/edit-000003.json").read_bytes() == last


def test_a_disk_that_fills_at_any_write_leaves_the_objects_and_the_journal_as_they_were(tmp_path):
    corrections = Corrections(result := stripes([0, 1, 2, 3, 4]), folder := tmp_path / "c")
    # The first edit makes the folder, and the one after the slider has moved writes the header again.
    for table in (result.lut, np.array([0, 1, 1, 2, 3], np.uint32)):
        corrections.set_segmentation(moved := replace(result, lut=table))
        before, had_folder = corrections.current, folder.exists()
        edit = edits.delete(before, [int(before.lut[4 if had_folder else 1])])
        for writes in itertools.count():
            with contextlib.suppress(OSError), disk.full(tmp_path, after=writes):
                corrections.apply(edit)
                break
            assert (corrections.current, folder.exists()) == (before, had_folder)
            np.testing.assert_array_equal(Corrections(moved, folder).current.lut, before.lut)
        assert writes > 1
        assert Corrections(moved, folder).current.count == corrections.current.count == before.count - 1
    assert not list(tmp_path.rglob("*.partial"))


def test_an_edit_that_another_window_has_overtaken_is_refused_and_changes_nothing(tmp_path):
    result = stripes([0, 1, 2, 3])
    first, second = (Corrections(result, tmp_path / "c") for _ in range(2))
    first.apply(edits.delete(first.current, [1]))
    with pytest.raises(InputError, match="Another window"):
        second.apply(edits.delete(second.current, [2]))
    assert (second.current.count, Corrections(result, tmp_path / "c").current.lut.tolist()) == (3, [0, 0, 2, 3])


def test_objects_of_two_pictures_are_never_joined():
    corrected = Corrections(mosaic(np.random.default_rng(0), (20, 20), samples=True)).current
    first, last = np.flatnonzero(corrected.sizes)[[0, -1]].tolist()
    with pytest.raises(InputError, match="different pictures"):
        edits.merge(corrected, [first, last])
    with pytest.raises(InputError, match="another picture"):
        edits.stroke(corrected, first, np.array([[5, 5]]), (2, 2), 1)
