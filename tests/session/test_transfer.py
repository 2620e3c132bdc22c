"""Packing a project, training the copy, following that, and bringing the model back."""

import contextlib
import shutil
import threading

import numpy as np
import pytest
import torch
from headless import HeadlessUser

import affseg
from affseg.annotation.pair import Pair
from affseg.annotation.voxel_classes import ClassLabels
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.inference.normalise import NormalisedImage
from affseg.network.model import load_model
from affseg.pipelines.datatypes import TrainingData, TrainingRequest
from affseg.pipelines.pack import MARGIN, pack
from affseg.pipelines.project import open_pair
from affseg.pipelines.train import train
from affseg.progress import NO_MONITOR, Cancelled, CancelToken, Monitor
from affseg.session.following import Followed
from affseg.session.session import Session
from affseg.store.curves import read_curves
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image, as_labels
from affseg.store.project import Project
from affseg.training.control import TrainingControl
from affseg.training.events import Budget, SnapshotTaken

from helpers import TINY, cells, nuclei, write_zarr

SPOT = np.s_[1500:1692, 400:592]


@pytest.fixture(scope="module")
def large():
    """Too large to be measured whole, and darker on the left, so that a crop would be normalised otherwise."""
    raw = np.tile(cells().raw, (12, 12)) * np.linspace(1, 9, 2304)
    raw[SPOT] = cells().raw * 2.0
    labels = np.zeros(raw.shape, np.uint16)
    labels[SPOT] = cells().labels
    return raw.astype(np.uint16), labels


@pytest.fixture
def open_project():
    with contextlib.ExitStack() as stack:
        yield lambda folder: stack.enter_context(HeadlessUser(folder))


def packed(tmp_path, *pairs, validation=()):
    pack(
        Project(tmp_path / "project"),
        TrainingData(pairs, validation),
        TINY,
        tmp_path / "packed",
        NO_MONITOR,
        network=False,
    )
    return Project(shutil.move(tmp_path / "packed", tmp_path / "server"))


def assert_trains_alike(tmp_path, copy, data):
    request = TrainingRequest(data, TINY, Budget(steps=4), "cpu", copy_limit=0)
    original = train(Project(tmp_path / "original"), request, TrainingControl(), NO_MONITOR)
    on_server = affseg.train(copy.folder, steps=4, device="cpu")
    assert on_server.info == original.info
    torch.testing.assert_close(on_server.network.state_dict(), original.network.state_dict(), rtol=0, atol=1e-6)


def test_a_packed_copy_is_small_lies_where_the_original_does_and_trains_to_the_same_weights(tmp_path, large):
    place = {"voxel_size": (0.5, 0.5), "offset": (10.0, -4.0), "unit": "micrometer"}
    raw = as_image(np.stack([large[0][::-1], large[0]]), ImageSpec(axes="cyx", channels=(1,), **place))
    pair = Pair(raw, as_labels(large[1]), sparse=True)
    copy = packed(tmp_path, pair)
    excerpt = open_pair(copy, copy.manifest.training[0]).raw
    assert (excerpt.shape, excerpt.frame) == (raw.shape, raw.frame)
    assert np.count_nonzero(excerpt.read()) < 0.4 * raw.box.size
    near = Box.of_slices(SPOT, raw.shape).grow([MARGIN[2]] * 2)
    for percentiles in ((1, 99.8), (20, 60)):
        np.testing.assert_array_equal(*(NormalisedImage(i, percentiles).read(near, 0)[0] for i in (excerpt, raw)))
    assert str(tmp_path) not in (copy.folder / "project.json").read_text()
    assert_trains_alike(tmp_path, copy, TrainingData([pair]))


def test_complete_labels_keep_their_offset_mask_empty_pictures_and_validation(tmp_path):
    raw = as_image(np.stack([nuclei().raw, nuclei(seed=1).raw]), ImageSpec(axes="szyx"))
    part, place = np.s_[:, 2:10, 8:72, 16:], ImageSpec(axes="szyx", offset=(2, 8, 16))
    ids = np.stack([nuclei().labels, 0 * nuclei().labels]).astype(np.uint64)[part] * 2**40
    mask = np.ones(ids.shape, np.uint8)
    mask[..., :9] = 0
    pair = Pair(raw, as_labels(ids, place), as_labels(mask, place))
    given = Pair(as_image(nuclei(seed=2).raw), as_labels(nuclei(seed=2).labels))
    copy = packed(tmp_path, pair, validation=[given])
    twin = open_pair(copy, copy.manifest.training[0])
    for sample in range(2):
        ours, theirs = (either.read_codes(raw.box, sample) for either in (pair, twin))
        np.testing.assert_array_equal(np.minimum(ours, 1), np.minimum(theirs, 1))
        assert len(set(zip(ours.flat, theirs.flat, strict=True))) == len(set(ours.flat)) == len(set(theirs.flat))
    assert_trains_alike(tmp_path, copy, TrainingData([pair], [given]))


def test_packing_that_is_cancelled_or_misplaced_leaves_nothing(tmp_path, trained):
    project, token = Project(trained), CancelToken()
    data = TrainingData([open_pair(project, project.manifest.training[0])])
    with pytest.raises(Cancelled):
        pack(project, data, {}, tmp_path / "packed", Monitor(lambda _: token.cancel(), token), network=True)
    assert not list(tmp_path.iterdir())
    (tmp_path / "thesis.txt").touch()
    for folder in (tmp_path, trained, trained / "inside"):
        with pytest.raises(InputError, match="new or empty folder"):
            pack(project, data, {}, folder, NO_MONITOR, network=True)


def test_the_model_comes_back_and_what_was_painted_since_stays(tmp_path, large, open_project):
    user = open_project(tmp_path / "project")
    session = user.session
    server, raw = session.transfer, as_image(write_zarr(tmp_path / "raw.zarr", large[0]))
    session.settings.choose(TINY)
    user.show(raw)
    user.start_painting()
    (painting,) = session.data.paintings
    painting.ids[SPOT] = cells().labels
    classes = ClassLabels(session.project)
    classes.marks_on(painting.pair).set_clicks([(classes.add("debris"), 0, (90, 2200))])
    server.pack(tmp_path / "packed", network=False)
    assert user.finish(server.pack_job) is None
    copy = Project(tmp_path / "packed")
    around_click = np.s_[40:140, 2150:2250]
    np.testing.assert_array_equal(
        open_pair(copy, copy.manifest.training[0]).raw.read(around_click), raw.read(around_click)
    )

    server.bring_back(copy.folder)
    assert "affseg train" in user.finish(server.bring_back_job)
    affseg.train(copy.folder, steps=6, device="cpu", settings={"training.seed": 7})
    painting.ids[10:30, 10:30] = 999
    session.settings.set_budget(Budget(steps=2))
    session.training.start()
    user.finish(session.training.job)
    server.bring_back(copy.folder)
    assert user.finish(server.bring_back_job) is None
    user.wait(lambda: session.model.source.get().own_model.info.step == 6)
    assert read_curves(session.project.curves_path)[-1].step == 6
    assert session.project.manifest.held_back == Project(copy.folder).manifest.held_back
    assert session.settings.choices["training.seed"] == 7
    assert (session.project.folder / "earlier" / "training" / "best.safetensors").exists()

    session.training.start()
    assert user.finish(session.training.job) is None
    assert read_curves(session.project.curves_path)[-1].step == 8
    session.close()
    assert open_project(session.project.folder).session.data.paintings[0].ids[20, 20] == 999


def test_held_back_cells_follow_their_image_and_a_foreign_or_damaged_copy_is_refused(tmp_path, trained, open_project):
    user = open_project(tmp_path / "project")
    session = user.session
    server = session.transfer
    user.show(as_image(cells(seed=1).raw), as_labels(cells(seed=1).labels))
    server.bring_back(trained)
    assert "other images" in user.finish(server.bring_back_job)

    user.show(as_image(cells().raw), as_labels(cells().labels))
    cut_short = shutil.copytree(trained, tmp_path / "cut short")
    for checkpoint in (cut_short / "checkpoints").iterdir():
        checkpoint.write_bytes(checkpoint.read_bytes()[:500])
    server.bring_back(cut_short)
    assert "damaged" in user.finish(server.bring_back_job)
    assert not session.project.model_path.exists()

    server.bring_back(trained)
    assert user.finish(server.bring_back_job) is None
    held = Project(trained).manifest.held_back.held
    assert held
    assert session.project.manifest.held_back.held == tuple((1, *cell[1:]) for cell in held)


def test_a_window_follows_another_trainer_and_neither_is_joined_by_a_second(
    tmp_path, trained, open_project, monkeypatch
):
    monkeypatch.setattr("affseg.session.following._LOOK_SECONDS", 0.05)
    user = open_project(shutil.copytree(trained, tmp_path / "project"))
    session = user.session
    with pytest.raises(InputError, match="open in another window"):
        Session(session.project.folder)
    control, choices = TrainingControl(), session.settings.choices | {"validation.patience": 77}
    request = TrainingRequest(session.data.pairs, choices, Budget(), "cpu")
    control.pause()
    trainer = threading.Thread(target=train, args=(Project(session.project.folder), request, control, NO_MONITOR))
    trainer.start()
    try:
        user.wait(lambda: session.training.other_trainer and session.settings.choices == choices)
        with pytest.raises(InputError, match="being trained already"):
            affseg.train(session.project.folder, steps=1)
        with pytest.raises(InputError, match="being trained already"):
            session.training.start_over()
        session.settings.choose(session.settings.choices | {"segment.threshold": 0.3})
        control.resume()
        user.wait(lambda: read_curves(session.project.curves_path)[-1].step > 200)
        control.snapshot()
        user.wait(lambda: not control.wants_snapshot)
    finally:
        control.stop()
        trainer.join()
    last = load_model(session.project.folder, torch.device("cpu")).info.step
    user.wait(lambda: not session.training.other_trainer and session.model.source.get().own_model.info.step == last)
    followed = user.log.of(Followed)[-1]
    assert followed.points[-1].step > 200
    assert "found" in followed.status.verdict
    assert followed.status.ending.startswith("Stopped.")
    assert user.log.of(SnapshotTaken)
    assert Project(session.project.folder).manifest.choices["segment.threshold"] == 0.3
