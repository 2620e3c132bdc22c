"""A user of a session whose work can be checked afterwards, from the files alone.

A `lab` is a folder with `raw.zarr`, the `project`, the uncorrected objects in `objects.npy`, and the outputs.
"""

import os
import random
import time
from unittest import mock

import numpy as np
from headless import HeadlessUser

import affseg
from affseg.analysis.correcting import edits
from affseg.analysis.correcting.gestures import Stroke
from affseg.progress import Notice
from affseg.session.jobs import Ended
from affseg.store.opening import as_image
from affseg.training.events import Budget, Started

#: With AFFSEG_LONG_TRIALS=1, every fault is tried at every place, and not at a few.
IS_LONG = bool(os.environ.get("AFFSEG_LONG_TRIALS"))
#: Wider than a chunk of a painting, and than one of an output.
SHAPE = (64, 576)
OUTPUTS = ("saved.zarr", "saved.tif")
_DOTS = np.random.default_rng(0).permutation(list(np.ndindex(SHAPE[0] // 2, SHAPE[1] // 2))) * 2


def dot(label):
    """Where the stroke with this id goes."""
    y, x = _DOTS[label]
    return np.s_[y : y + 2, x : x + 2]


class User(HeadlessUser):
    """Methods that start a job wait for it, and return the sentence that it failed with, if it did."""

    def __init__(self, lab, project="project"):
        super().__init__(lab / project)
        self.lab = lab

    @property
    def picture(self):
        return next(picture for picture in self.session.data.pictures if picture.painting)

    @property
    def painting(self):
        return self.picture.painting

    @property
    def notices(self):
        return [event.text for event in self.log.of(Notice)]

    def annotate(self):
        self.show(as_image(self.lab / "raw.zarr"))
        return self.start_painting()

    def stroke(self):
        """Paint a new object, mark its place as complete, and return its id."""
        label = self.painting.unused_id()
        self.painting.ids[dot(label)] = label
        self.painting.known[dot(label)] = 1
        return label

    def train(self, steps=1):
        self.session.settings.set_budget(Budget(steps=steps))
        self.session.training.start()
        return self.finish(self.session.training.job)

    def segment(self):
        self.wait(lambda: self.session.model.is_ready)
        self.session.data.show(self.picture)
        self.session.results.segment(self.painting.pair.raw)
        error = self.finish(self.session.results.segment_job)
        self.wait(lambda: not self.objects.is_busy)
        return error

    def open_result(self):
        self.session.data.show(self.picture)
        self.settle(lambda: self.objects.result)

    def start_correcting(self, deleted):
        """Have the first so many objects deleted, which is one more or one fewer than now."""
        if deleted < self.deleted():
            self.gestures.undo()
        else:
            self.edit_result(lambda now: edits.delete(now, [int(_ids(self.lab)[deleted - 1])]))

    def correct(self, deleted):
        self.start_correcting(deleted)
        return self.finish(self.objects.job)

    def save(self, name):
        self.session.saver.save(self.lab / name, overwrite=True)
        return self.finish(self.session.saver.job)

    def save_as(self, name):
        self.session.data.save_as(self.lab / name, self.session.settings.choices)
        return self.finish(self.session.data.save_as_job)

    def deleted(self):
        return deleted_in(self.objects.result.objects.read(), self.lab)

    def strokes(self):
        """The ids that are painted, once the painting is seen to be sound."""
        ids, known = self.painting.ids[...], self.painting.known[...]
        expected, labels = np.zeros_like(ids), np.unique(ids[ids > 0]).tolist()
        for label in labels:
            expected[dot(label)] = label
        assert np.array_equal(ids, expected)
        assert not known[ids == 0].any(), "an object is taken for background"
        assert self.painting.unused_id() > ids.max()
        return set(labels)

    def trains_on_from(self):
        """The step from which training goes on, which it does without a word about damage."""
        assert self.train() is None
        assert not [text for text in self.notices if "damaged" in text]
        return self.log.of(Started)[-1].step


def _ids(lab):
    return np.setdiff1d(np.load(lab / "objects.npy"), 0)


def deleted_in(objects, lab):
    """How many of the first objects are gone. Every other voxel must be as it was."""
    original = np.load(lab / "objects.npy")
    count = len(np.setdiff1d(_ids(lab), objects))
    assert np.array_equal(objects, np.where(np.isin(original, _ids(lab)[:count]), 0, original))
    return count


def saved_in(lab, name):
    """As `deleted_in`, of an output; or of the one before it, if saving was cut short and says so."""
    try:
        return deleted_in(affseg.open_labels(lab / name).read(), lab)
    except affseg.InputError as error:
        if "cut short" not in str(error):
            raise
        (earlier,) = (path for path in lab.glob(f"{name}?*") if path.name in str(error))
        return deleted_in(affseg.open_labels(earlier.rename(lab / name)).read(), lab)


def brush_until_killed(lab, pipe):
    """Dab ten times a second in a new project. Sends each pixel, with the time of its gesture."""
    mock.patch("affseg.store.recent.data_directory", return_value=lab.parent / "user data").start()
    user = User(lab, "brushed")
    user.show(as_image(lab / "raw.zarr"))
    for x in range(0, SHAPE[1], 4):
        made = time.time()
        user.gestures.brush(Stroke(0, ((9, x),), (1, 1)))
        pipe.send(((9, x), made))
        user.settle(lambda made=made: time.time() > made + 0.1)


def work_until_killed(lab, seed, pipe):
    """Paint, checkpoint, correct and save all at once. Sends (what, value, time) when each is begun and done."""
    from affseg.training.events import Paused

    mock.patch("affseg.store.recent.data_directory", return_value=lab.parent / "user data").start()
    user, chance, saving = User(lab), random.Random(seed), {}
    session = user.session

    def tell(what, value):
        pipe.send((what, value, time.time()))

    def note(job, event):
        if isinstance(event, Ended) and event.error:
            tell("failed", event.error)
        elif isinstance(event, Ended) and job is session.saver.job:
            tell(*saving.popitem())
        elif isinstance(event, Ended) and job is user.objects.job and not user.objects.is_busy:
            tell("corrections", user.deleted())
        elif isinstance(event, Paused):
            tell("checkpoint", event.step)
            session.training.control.resume()

    user.open_result()
    session.training.start()
    user.wait(lambda: user.log.of(Started))
    tell("ready", None)
    session.jobs.delivered.connect(note)
    while True:
        session.poll()
        if chance.random() < 0.5:
            tell("stroke", user.stroke())
        if chance.random() < 0.1:
            session.training.control.pause()
        if not user.objects.is_busy and chance.random() < 0.3:
            deleted = user.deleted()
            wanted = deleted + (1 if chance.random() > deleted / 8 or not user.gestures.to_undo else -1)
            tell("corrections begun", wanted)
            user.start_correcting(wanted)
        if not session.saver.job.is_running:
            name = chance.choice(OUTPUTS)
            saving[name] = user.deleted()
            tell(f"{name} begun", saving[name])
            session.saver.save(lab / name, overwrite=True)
        time.sleep(0.02)
