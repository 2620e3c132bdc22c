import shutil
import subprocess
import sys

import dask.array
import numpy as np
import pytest
import tifffile
import zarr

import affseg

from helpers import TINY, cells, nuclei


def test_importing_loads_neither_torch_nor_qt():
    code = "import sys, affseg; affseg.open_image; print({'torch', 'qtpy', 'napari'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_training_does_not_wait_for_torchs_compiler_to_load(tmp_path):
    code = """
import sys, affseg, affseg.simulation
sample = affseg.simulation.epithelium((128, 128))
affseg.train(sys.argv[1], sample.raw, sample.labels, steps=1, device="cpu")
print({"torch._dynamo", "sympy"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "p"], text=True).strip() == "set()"


@pytest.mark.parametrize("wrap", [dask.array.from_array, zarr.array, affseg.open_image])
def test_any_kind_of_array_gives_the_result_of_numpy(trained, wrap):
    expected = affseg.segment(trained, cells().raw).read()
    assert np.array_equal(affseg.segment(trained, wrap(cells().raw)).read(), expected)


def test_a_volume_without_a_file_is_copied_into_a_project_that_still_trains_after_a_move(tmp_path):
    specimen, options = nuclei(), {"steps": 2, "device": "cpu"}
    affseg.train(tmp_path / "a", specimen.raw, specimen.labels, voxel_size=(4, 1, 1), settings=TINY, **options)
    model = affseg.train(shutil.move(tmp_path / "a", tmp_path / "b"), **options)
    assert model.info.voxel_size == (4, 1, 1)
    assert affseg.segment(model, specimen.raw, voxel_size=(4, 1, 1)).shape == specimen.raw.shape


def test_a_box_of_one_plane_is_predicted_from_the_planes_around_it_and_keeps_its_place(tmp_path):
    raw, options = nuclei().raw, {"box": np.s_[5:6, 8:, :], "voxel_size": (4, 1, 1)}
    model = affseg.train(tmp_path / "a", raw, nuclei().labels, steps=2, settings=TINY, device="cpu")
    whole = affseg.predict(model, raw, voxel_size=(4, 1, 1)).read()
    np.testing.assert_allclose(affseg.predict(model, raw, **options).read(), whole[:, 5:6, 8:], atol=1e-4)
    assert affseg.segment(model, raw, tmp_path / "b.zarr", **options).frame_along("zyx").offset == (20, 8, 0)


def test_a_box_is_scored_against_its_part_of_the_truth(trained):
    scores = affseg.evaluate(affseg.segment(trained, cells().raw, box=np.s_[50:150, 20:]), cells().labels)
    assert scores.objects == len(np.unique(cells().labels[50:150, 20:]))
    assert scores.ap50 > 0.5


def test_ids_are_not_repeated_between_samples(trained):
    objects = affseg.segment(trained, np.stack([cells().raw] * 2), axes="syx")
    assert objects.samples == 2
    assert set(np.intersect1d(objects.read(sample=0), objects.read(sample=1))) <= {0}


def test_nan_in_the_raw_gives_no_objects_there_and_no_nan_anywhere(trained):
    raw = cells().raw.astype(np.float32)
    raw[:40] = np.nan
    assert np.isfinite(affseg.predict(trained, raw).read()).all()
    objects = affseg.segment(trained, raw).read()
    assert not objects[:40].any()
    assert objects[40:].any()


def test_a_box_of_planes_keeps_its_samples_and_channels(trained):
    raw = np.stack([np.dstack([cells(seed).raw * 0, cells(seed).raw]) for seed in (0, 1)])
    options = {"axes": "syxc", "channels": [1]}
    part = affseg.predict(trained, raw, box=np.s_[10:50, -60:], **options)
    whole = affseg.predict(trained, raw, **options)
    np.testing.assert_allclose(part.read(sample=1), whole.read(np.s_[10:50, -60:], sample=1), atol=1e-4)


def test_a_glob_gives_a_list(trained, tmp_path):
    tifffile.imwrite(tmp_path / "only.tif", cells().raw)
    assert [objects.shape for objects in affseg.segment(trained, str(tmp_path / "*.tif"))] == [(192, 192)]


def test_the_truth_with_other_ids_scores_perfectly():
    scores = affseg.evaluate(cells().labels.astype(np.uint64) + 2**60, cells().labels)
    assert (scores.found, scores.mean_ap) == (scores.objects, 1)
    assert scores.voi == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    "call",
    [
        lambda: affseg.open_image(None),
        lambda: affseg.open_image([[1, 2], [3, 4]]),
        lambda: affseg.open_image(np.ones(5)),
        lambda: affseg.open_image(np.ones((0, 5))),
        lambda: affseg.open_image(np.ones((5, 5)), channels="red"),
        lambda: affseg.open_image(np.ones((5, 5))).read(sample=1),
        lambda: affseg.open_image(np.ones((5, 5))).read(np.s_[::2, :]),
        lambda: affseg.open_image(np.ones((5, 5))).read(np.s_[1:2]),
        lambda: affseg.open_image(""),
        lambda: affseg.segment(None, np.ones((5, 5))),
        lambda: affseg.segment("project", np.ones((5, 5)), np.ones((5, 5))),
        lambda: affseg.predict("project", np.ones((5, 5)), settings=3),
        lambda: affseg.train(np.ones((5, 5)), np.ones((5, 5))),
        lambda: affseg.train("", np.ones((5, 5)), np.ones((5, 5))),
    ],
)
def test_bad_input_raises_input_error(call):
    with pytest.raises(affseg.InputError):
        call()


def test_the_panel_loads_no_library_that_it_needs_only_later():
    slow = {"torch", "pandas", "pyqtgraph", "scipy.ndimage", "scipy.sparse", "scipy.spatial", "scipy.special"}
    code = f"import sys, affseg.gui.panel; print({slow} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
