import shutil

import numpy as np
import pandas as pd
import pytest
import tifffile
from headless import HeadlessUser
from training.builders import QUICK

import affseg
from affseg import simulation
from affseg.analysis.correcting.gestures import Stroke
from affseg.geometry import Box
from affseg.pipelines.datatypes import View
from affseg.session.model import ModelFile
from affseg.store.project import Role
from affseg.training.events import DotsRead, LabelsRead

SPOTS, OTHER = simulation.spots((128, 128)), simulation.spots((96, 96), seed=1)
SMALL = QUICK | {"network.width": 8, "network.depth": 2, "training.patch": (32, 32), "training.batch": 4}
CLICK = (2.0, 2.0)


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counter")
    affseg.train(folder, SPOTS.raw, dots=SPOTS.dots, steps=50, settings=SMALL, device="cpu")
    return folder


@pytest.fixture
def user(tmp_path):
    with HeadlessUser(tmp_path / "project") as user:
        user.session.settings.choose(SMALL)
        yield user


def show(user, raw, path):
    tifffile.imwrite(path, raw)
    user.show(affseg.open_image(path, axes="zyx"[-raw.ndim :]), name=path.name)
    return user.session.data.current


def at(user, *voxel):
    return View(user.session.data.image, 0, Box.of_voxel(voxel))


def test_dots_and_boxes_are_steps_of_the_history_and_outlast_the_session(user, tmp_path):
    session, picture = user.session, show(user, simulation.spots((9, 40, 40)).raw, tmp_path / "volume.tif")
    box, radii = Box((4, 0, 0), (5, 30, 30)), (0, *CLICK)
    for voxel in ((4, 10, 10), (4, 20, 20), (4, 25, 25), (8, 10, 10), (5, 21, 20)):
        session.dots.toggle(0, voxel, radii)
    session.dots.complete(View(picture.image, 0, box))
    session.dots.erase(Stroke(0, ((4, 11, 10), (4, 12, 10)), radii))
    session.dots.reopen(0, (4, 1, 1))
    user.settle()
    assert (picture.dots.points(0).tolist(), picture.dots.picture(0).boxes) == ([[4, 25, 25], [8, 10, 10]], set())
    assert (picture.role, session.dots.is_alone) == (Role.LEARN, True)
    with pytest.raises(affseg.InputError, match="exist nowhere else"):
        session.data.remove([picture])
    for _ in range(8):
        session.gestures.undo()
    user.settle()
    assert (picture.role, session.dots.is_alone, session.data.training) == (Role.SEGMENT, False, [])
    for _ in range(6):
        session.gestures.redo()
    user.settle()
    session.close()
    with HeadlessUser(tmp_path / "project") as later:
        (dotted,) = later.session.data.dotted
        assert dotted.points(0).tolist() == [[4, 10, 10], [4, 25, 25], [8, 10, 10]]
        assert (dotted.picture(0).boxes, later.session.dots.is_alone) == ({box}, True)


def test_a_count_is_that_of_the_command_line_until_the_user_overrules_it(user, counter, tmp_path):
    session, counting = user.session, user.session.counting
    gone = show(user, SPOTS.raw, tmp_path / "gone.tif")
    first, second = (show(user, OTHER.raw, tmp_path / name) for name in ("=first.tif", "second.tif"))
    gone.image = None
    (tmp_path / "gone.tif").unlink()
    session.model.load(ModelFile(counter / "best.safetensors"))
    user.wait(lambda: session.model.source.can_count)
    assert not session.model.can_segment
    counting.count(session.data.pictures)
    user.finish(counting.job)
    session.look_at(View(second.image, 0, second.image.box))
    peaks = affseg.count(counter, OTHER.raw).to_numpy().tolist()
    assert (gone.count, first.count, second.count) == (None, len(peaks), len(peaks))
    np.testing.assert_allclose(counting.density.values, affseg.predict(counter, OTHER.raw).read()[0], atol=1e-5)

    empty = np.unravel_index(counting.density.values.argmin(), OTHER.raw.shape)
    session.dots.confirm(at(user, *np.add(peaks[3], 1).tolist()), CLICK)
    session.dots.reject(at(user, *peaks[5]), CLICK)
    session.dots.reject(at(user, *peaks[9]), CLICK)
    session.dots.toggle(0, empty, CLICK)
    user.settle()
    assert second.dots.points(0).tolist() == sorted([peaks[3], list(empty)])
    assert second.count == len(peaks) - 1
    counting.save(tmp_path / "dots.csv")
    user.finish(counting.save_job)
    saved = {
        name: rows[["y", "x"]].to_numpy().tolist() for name, rows in pd.read_csv(tmp_path / "dots.csv").groupby("file")
    }
    assert saved == {"'=first.tif": peaks, "second.tif": sorted([*peaks[:5], *peaks[6:9], *peaks[10:], list(empty)])}


def test_the_first_object_makes_a_run_on_dots_learn_objects_too(counter, tmp_path):
    with HeadlessUser(shutil.copytree(counter, tmp_path / "project")) as user:
        session = user.session
        session.gestures.set_starts_training(True)
        session.data.show(session.data.pictures[0])
        session.dots.toggle(0, (3, 3), CLICK)
        user.wait(lambda: user.log.of(DotsRead))
        session.gestures.brush(Stroke(0, ((60, 60), (60, 61)), (6.0, 6.0)))
        user.wait(lambda: user.log.of(LabelsRead))
        assert (session.model.can_segment, session.model.source.can_count, session.dots.is_alone) == (True, True, False)
