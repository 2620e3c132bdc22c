"""Files as users have them, opened through the panel."""

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image
from qtpy.QtCore import QMimeData, QPoint, QPointF, Qt, QTimer, QUrl
from qtpy.QtGui import QDragEnterEvent, QDropEvent
from qtpy.QtWidgets import QApplication
from scipy import ndimage
from skimage.segmentation import find_boundaries
from store.instrument_files import write_czi

import affseg
from affseg.progress import NO_MONITOR
from affseg.store.saving import save

from helpers import cells, photo, scattered, write_zarr


def drop(robot, *paths):
    """On the panel."""
    data = QMimeData()
    data.setUrls([QUrl.fromLocalFile(str(path)) for path in paths])
    rest = Qt.DropAction.CopyAction, data, Qt.MouseButton.LeftButton, Qt.KeyboardModifier.NoModifier
    for event in (QDragEnterEvent(QPoint(9, 9), *rest), QDropEvent(QPointF(9, 9), *rest)):
        QApplication.sendEvent(robot.panel, event)
    robot.wait(0.05)
    robot.ui.layers.settle()
    return robot.ui.pictures


def write_folder(folder, pictures):
    folder.mkdir()
    for name, picture in pictures.items():
        tifffile.imwrite(folder / f"{name}.tif", picture)
    return folder


def test_of_many_arrays_the_user_ticks_a_branch(open_robot, tmp_path):
    zarr.open_group(path := tmp_path / "data.zarr", zarr_format=2)
    for seed, part in enumerate(("first", "second", "third")):
        zarr.open_group(path / part, zarr_format=2)
        write_zarr(path / part / "raw", cells(seed).raw)
        write_zarr(path / part / "labels", cells(seed).labels)
    robot = open_robot()

    def tick_second():
        picker = QApplication.activeModalWidget()
        picker.tree.findItems("second", Qt.MatchFlag.MatchExactly)[0].setCheckState(0, Qt.CheckState.Checked)
        picker.open_button.click()

    for answer, names in (
        (lambda: QApplication.activeModalWidget().reject(), []),
        (tick_second, ["second/raw", "second/labels"]),
    ):
        timer = QTimer(interval=20)
        timer.timeout.connect(lambda answer=answer: QApplication.activeModalWidget() and answer())
        timer.start()
        robot.viewer.open(path, plugin="napari-affseg")
        timer.stop()
        assert [layer.name for layer in robot.viewer.layers] == names


def test_guessed_channels_can_be_read_as_planes(open_robot, tmp_path):
    raw = np.stack([cells(seed).raw for seed in range(3)]).astype(np.uint16)
    robot = open_robot()
    data = drop(robot, write_zarr(tmp_path / "raw.zarr", raw))
    assert (data.readings.question.text(), data.readings.axes.currentText()) == ("A guess:", "3 channels (cyx)")
    robot.pick(data.readings.axes, "3 planes (zyx)")
    np.testing.assert_array_equal(robot.ui.context.reference.image.read(), raw[None])
    assert [layer.data.shape for layer in robot.viewer.layers] == [raw.shape]
    robot.pick(data.readings.axes, "3 channels (cyx)")
    assert robot.ui.context.reference.image.channels == len(robot.viewer.layers) == 3


def test_a_folder_is_one_stack_or_separate_pictures(open_robot, tmp_path):
    folders = [
        write_folder(tmp_path / part, {n: getattr(cells(n), part) for n in range(2)}) for part in ("raw", "labels")
    ]
    robot = open_robot()
    data = drop(robot, *folders)
    assert data.readings.question.text() == "One stack, or not?"
    assert robot.ui.session.data.current.pair.raw.shape == (2, 192, 192)
    robot.pick(data.readings.axes, "2 separate pictures (syx)")
    assert (robot.ui.session.data.current.pair.raw.samples, robot.ui.session.data.current.pair.raw.shape) == (
        2,
        (192, 192),
    )
    np.testing.assert_array_equal(robot.ui.session.data.current.pair.labels.read(None, 1), cells(1).labels)


def test_any_level_of_a_pyramid_is_trained_on_with_labels_of_the_finest(open_robot, tmp_path):
    raw, labels = (np.kron(array, np.ones((4, 4), array.dtype)) for array in (cells().raw, cells().labels))
    save(affseg.open_image(raw, voxel_size=(0.5, 0.5)), tmp_path / "raw.zarr", NO_MONITOR)
    tifffile.imwrite(tmp_path / "labels.tif", labels)
    robot = open_robot()
    data = drop(robot, tmp_path / "raw.zarr", tmp_path / "labels.tif")
    assert robot.ui.context.reference.layer.multiscale
    assert tuple(robot.ui.images.labels.value.scale) == (0.5, 0.5)
    robot.pick(data.readings.level, "2: 192 x 192")
    assert robot.ui.session.data.current.pair.raw.voxel_size == (2, 2)
    np.testing.assert_array_equal(robot.ui.session.data.current.pair.raw.read()[0], cells().raw)
    codes = robot.ui.session.data.current.pair.read_codes(robot.ui.session.data.current.pair.raw.box, 0)
    assert np.mean((codes > 0) == (cells().labels > 0)) > 0.99
    robot.pick(data.readings.level, "0: 768 x 768")
    assert robot.ui.session.data.current.pair.raw.shape == (768, 768)


def test_a_mask_that_napari_opened_as_an_image_becomes_objects(open_robot, tmp_path):
    ids = cells().labels
    mask = (ndimage.maximum_filter(ids, 3) == ndimage.minimum_filter(ids, 3)) * np.uint8(255)
    tifffile.imwrite(tmp_path / "cells.tif", cells().raw)
    tifffile.imwrite(tmp_path / "cells_mask.tif", mask)
    robot = open_robot()
    data = robot.ui.pictures
    robot.viewer.open([tmp_path / "cells.tif", tmp_path / "cells_mask.tif"])
    for offer in ("Use as labels", "Split into pieces"):
        robot.wait_until(lambda offer=offer: data.offers.isVisible() and data.offers.button.text() == offer, 20)
        robot.click(data.offers.button)
    robot.ui.layers.settle()
    np.testing.assert_array_equal(robot.ui.session.data.current.pair.labels.read(), ndimage.label(mask)[0])
    np.testing.assert_array_equal(robot.ui.images.labels.value.data, ndimage.label(mask)[0])
    assert len(robot.viewer.layers) == 2


def test_a_czi_opens_with_its_inverted_mask_in_rgb_and_outlines_are_named(open_robot, tmp_path):
    discs = scattered(128, 9)
    Image.fromarray(discs == 0).convert("RGB").save(tmp_path / "a_mask.png")
    Image.fromarray(find_boundaries(discs)).save(tmp_path / "b_mask.png")
    robot = open_robot()
    data = drop(robot, write_czi(tmp_path / "a.czi", [({}, photo(discs))]), tmp_path / "a_mask.png")
    robot.wait_until(lambda: data.offers.isVisible() and "inverted" in data.offers.text.text(), 20)
    robot.click(data.offers.button)
    robot.ui.layers.settle()
    pair = robot.ui.session.data.current.pair
    assert (pair.raw.voxel_size, pair.labels.read().max()) == ((0.5, 0.25), 9)
    robot.pick(robot.ui.images.labels, "(none)")
    drop(robot, tmp_path / "b_mask.png")
    robot.wait_until(lambda: "only the outlines" in robot.panel.message.text(), 20)


def test_two_folders_pair_by_name_and_the_unpaired_are_named(open_robot, tmp_path):
    small, large = cells(1, (96, 128)), cells()
    raws = write_folder(tmp_path / "raw", {"a": large.raw, "b": small.raw, "lonely": large.raw})
    labels = write_folder(tmp_path / "labels", {"a_masks": large.labels, "b_masks": small.labels})
    robot = open_robot()
    drop(robot, labels)
    assert "Add with labels" in robot.panel.message.text()
    assert not robot.viewer.layers
    robot.ui.images.add_folders(raws, labels)
    robot.wait_until(lambda: len(robot.ui.session.data.training) == 2, 20)
    assert [pair.labels.shape for pair in robot.ui.session.data.training] == [(192, 192), (96, 128)]
    assert "There are no labels for lonely.tif" in robot.panel.message.text()


@pytest.mark.parametrize("damaged", [".zarray", "0.0"])
def test_a_damaged_file_gets_a_sentence(open_robot, tmp_path, damaged):
    path = write_zarr(tmp_path / "raw.zarr", cells().raw)
    (path / damaged).write_bytes((path / damaged).read_bytes()[:40])
    robot = open_robot()
    drop(robot, path)
    assert "damaged" in robot.panel.message.text()
    assert not robot.viewer.layers
