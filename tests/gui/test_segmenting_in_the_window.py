import dask.array
import numpy as np
import pytest
import zarr
from qtpy.QtCore import Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QFileDialog

import affseg
from affseg.inference.own_model import NetworkPredictor

from helpers import cells


@pytest.fixture
def robot(open_robot, project):
    robot = open_robot(project, choices={})
    robot.see_all()
    return robot


def count(layer):
    return len(np.unique(layer.data))


def test_the_slider_merges_and_splits_without_the_network(robot, monkeypatch):
    results, layer = robot.ui.results, robot.viewer.layers["outlines"]
    tuned = len(np.unique(robot.segment()))
    with monkeypatch.context() as patch:
        patch.delattr(NetworkPredictor, "predict")
        for showing in ("finished result", "live outlines"):
            robot.pick(robot.ui.objects.showing, showing)
            QTest.keyClick(results.slider, Qt.Key.Key_End)
            robot.wait_until(lambda: count(layer) >= tuned - 2)
            QTest.keyClick(results.slider, Qt.Key.Key_Home)
            robot.wait_until(lambda: count(layer) < tuned / 4)
    robot.click(results.fold.heading)
    robot.click(results.form.reset)
    robot.wait_until(lambda: robot.ui.session.objects.result.count in (tuned, tuned - 1) and count(layer) > tuned / 2)
    assert not robot.panel.message.text()


def test_outlines_fill_and_napari_has_no_complaint_in_3d(recwarn, robot):
    viewer, layers = robot.viewer, robot.viewer.layers
    viewer.add_image(np.stack([cells().raw] * 3), name="planes")
    robot.ui.layers.settle()
    robot.type(robot.ui.images.fields.axes, "syx")
    robot.segment()
    robot.wait_until(lambda: layers["outlines"].ndim == 3)
    viewer.dims.ndisplay = 3
    robot.wait(0.1)
    viewer.dims.ndisplay = 2
    assert layers["outlines"].contour == 1
    assert not [warning for warning in recwarn if "Contours" in str(warning.message)]


def test_outlines_follow_the_view_and_keep_their_colours(robot):
    outlines = robot.viewer.layers["outlines"]
    before = robot.outlines()
    robot.look_at((120, 80), 90)
    robot.wait_for_outlines()
    box = robot.ui.context.view.box
    assert box.shape[0] in (90, 91)
    assert (robot.outlines() == before[box.slices]).mean() > 0.85
    assert tuple(outlines.translate) == box.start
    assert robot.segment(robot.ui.results.view).shape == box.shape


def test_outlines_that_the_user_deletes_stay_away(robot):
    robot.viewer.layers.remove("outlines")
    robot.look_at((120, 80), 90)
    robot.wait_until(lambda: robot.ui.objects.showing.currentText() == "no outlines")
    assert "outlines" not in robot.viewer.layers
    robot.pick(robot.ui.objects.showing, "live outlines")
    robot.wait_until(lambda: "outlines" in robot.viewer.layers and robot.outlines().any())


def test_any_kind_of_layer_is_segmented_in_its_place(robot):
    raw, ui = cells(seed=1).raw, robot.ui
    kinds = {
        "numpy": (raw, {"scale": (0.3, 0.3), "translate": (-20, 7.5)}),
        "zarr": (zarr.array(raw, chunks=(64, 64)), {"rotate": 30}),
        "dask": (dask.array.from_array(raw, 50), {"scale": (-2, 2)}),
        "multiscale": ([raw, raw[::2, ::2]], {"scale": (4, 4), "translate": (8, 8)}),
    }
    results = []
    for name, (data, placement) in kinds.items():
        layer = robot.viewer.add_image(data, name=name, **placement)
        robot.wait_until(lambda layer=layer: ui.context.reference.layer is layer)
        assert ui.images.labels.value is None
        results.append(robot.segment())
        for corner in [(0, 0), (191, 100)]:
            np.testing.assert_allclose(
                robot.viewer.layers["outlines"].data_to_world(corner), layer.data_to_world(corner)
            )
    assert affseg.evaluate(results[0], cells(seed=1).labels).ap50 > 0.5
    assert all(np.array_equal(result, results[0]) for result in results)
    robot.pick(ui.pictures.picture, "raw")
    assert ui.images.labels.currentText() == "labels"


def test_a_huge_image_is_outlined_in_a_box_and_its_segmentation_can_be_cancelled(robot):
    ui, layers = robot.ui, robot.viewer.layers
    huge = dask.array.tile(dask.array.from_array(np.tile(cells().raw, (4, 4))), (12, 12))
    robot.viewer.add_image([huge, np.zeros((576, 576), huge.dtype)], name="huge", contrast_limits=(0, 255))
    robot.wait_until(
        lambda: (
            ui.session.preview.segmentation.image.shape == huge.shape
            and "guides" in layers
            and len(layers["guides"].data) == 4
        )
    )
    assert max(layers["outlines"].data.shape) < 1000
    np.testing.assert_array_equal(layers["guides"].data[0, 0] + 0.5, layers["outlines"].translate)
    robot.look_at((4000, 4000), 200)
    robot.wait_for_outlines()
    assert not layers["guides"].data[:, 1].any()

    robot.click(ui.results.whole)
    robot.wait_until(lambda: ui.results.progress.maximum() > 1)
    robot.click(ui.results.cancel)
    robot.wait_until(ui.results.whole.isEnabled)
    assert ui.session.objects.is_live


def test_a_loaded_model_refuses_an_image_with_other_channels(open_robot, trained, monkeypatch):
    robot = open_robot()
    robot.viewer.add_image(np.stack([cells().raw] * 3, axis=-1), rgb=True)
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(trained / "best.safetensors"), ""))
    robot.choose_from_menu("Load a model...")
    robot.wait_until(lambda: "channel" in robot.panel.message.text())
    robot.type(robot.ui.images.fields.channels, "1")
    assert affseg.evaluate(robot.segment(), cells().labels).ap50 > 0.5
