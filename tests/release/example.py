"""Makes a small project with one of everything that is stored, from simulated data, and notes what it holds.

    PYTHONPATH=tests python tests/release/example.py tests/release/format-N.zip

Run this when a stored format changes, and add the archive. Those of earlier formats are never made again or removed.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile
from headless import HeadlessUser

import affseg
from affseg.analysis.correcting import edits
from affseg.analysis.correcting.gestures import Stroke
from affseg.analysis.correcting.journal import Filters
from affseg.analysis.reviewing.proposals import middle_of
from affseg.cli.main import main as command
from affseg.geometry import Box
from affseg.pipelines.datatypes import View
from affseg.store.curves import read_curves
from affseg.store.opening import as_image
from affseg.store.snapshots import list_snapshots, read_snapshot

from helpers import cells, nuclei

SMALL = {"network.width": 8, "network.depth": 2, "training.batch": 2, "training.keep_checkpoints": 1}


class OpenProject(HeadlessUser):
    def __exit__(self, *error):
        super().__exit__(*error)
        assert self.log.errors == []

    def largest_objects(self):
        return np.argsort(self.objects.result.sizes)[::-1].tolist()

    def click_classes(self):
        now = self.objects.result
        for name, labels in (("large", self.largest_objects()[1:4]), ("smaller", self.largest_objects()[8:11])):
            self.classes.add_class(name)
            for label in labels:
                self.classes.click(0, middle_of(now.objects.read() == label, now.box), name)
        self.settle()


def teach_object_classes(project, raw):
    with OpenProject(project) as user:
        user.show(as_image(raw))
        user.segment()
        user.click_classes()


def contents(folder):
    """All that a user can get out of the example in `folder`, as arrays and as plain values."""
    raw, model = folder / "cells.tif", folder / "cells.safetensors"
    with OpenProject(folder / "project") as user:
        session, (painting,) = user.session, user.session.data.paintings
        session.data.show(session.data.picture_of(painting.pair.raw))
        user.settle(lambda: session.model.is_ready and user.classes.classified)
        marks, classified = session.data.classes.marks_on(painting.pair), user.classes.classified
        snapshot = read_snapshot(list_snapshots(session.project.snapshots)[-1])
        found = {
            "painted": painting.pair.labels.read(),
            "known": painting.pair.mask.read(),
            "accepted": sorted(painting.pair.accepted),
            "given": [pair.labels.read() for pair in session.data.training if pair is not painting.pair],
            "class_names": list(session.data.classes.names.values()),
            "class_strokes": np.asarray(marks.strokes[:, :]),
            "class_clicks": [(number, *voxel) for number, _, voxel in marks.clicks],
            "choices": json.dumps(session.settings.choices, sort_keys=True),
            "curve": [(point.step, point.loss) for point in read_curves(session.project.curves_path)],
            "snapshot": snapshot.outputs["affinities"].prediction[0][..., :16, :16],
            "corrected": user.objects.result.objects.read(),
            "object_classes": classified.columns()["class"].tolist(),
            "uncorrected": user.objects.result.segmentation.objects.read(),
            "pictures": [(each.name, each.condition, each.role.value) for each in session.data.pictures],
        }
    outputs = {
        "project": (folder / "project", raw),
        "pretraining": (folder / "project" / "pretraining", raw),
        "model": (model, raw),
        "model_3d": (folder / "nuclei.safetensors", folder / "nuclei.tif"),
    }
    for name, (used, image) in outputs.items():
        found[f"prediction_of_{name}"] = affseg.predict(used, image, device="cpu").read()[..., 16:32, 16:32]
    found["objects_of_model"] = affseg.segment(model, raw, device="cpu").read()
    return {name: np.asarray(value) for name, value in found.items()}


def build(folder):
    project, raw, specimen, other = folder / "project", folder / "cells.tif", cells(3, (128, 128)), cells(4, (64, 64))
    calibration = {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "um"}}
    tifffile.imwrite(raw, specimen.raw, **calibration)
    small = [f"--set={key}={value}" for key, value in SMALL.items()]
    assert (
        command(["pretrain", str(project), "--raw", str(raw), "--seconds=1", "--set=snapshots.interval=0", *small]) == 0
    )
    shutil.rmtree(project / "pretraining" / "checkpoints")
    raws, labels = [raw, other.raw], [specimen.labels * (specimen.labels % 4 > 0), other.labels]
    data = {"sparse": True, "voxel_size": (0.5, 0.5), "device": "cpu"}
    affseg.train(
        project, raws, labels, steps=1, settings=SMALL | {"snapshots.keep": 1, "training.patch": (48, 48)}, **data
    )
    _paint(project)
    affseg.train(project, steps=300, device="cpu")
    _correct(project)
    assert command(["export", str(project), str(folder / "cells.safetensors")]) == 0

    volume = nuclei(0, (8, 48, 48))
    tifffile.imwrite(folder / "nuclei.tif", volume.raw, imagej=True, metadata={"axes": "ZYX"})
    with tempfile.TemporaryDirectory() as scratch:
        affseg.train(scratch, volume.raw, volume.labels, steps=20, settings=SMALL | {"network.width": 4}, device="cpu")
        assert command(["export", scratch, str(folder / "nuclei.safetensors")]) == 0


def _paint(project):
    with OpenProject(project) as user:
        session = user.session
        session.data.show(session.data.pictures[0])
        user.start_painting()
        session.data.paintings[0].known[:4, :20] = 1
        upper, lower = map(session.data.classes.add, ("upper", "lower µ"))
        marks = session.data.classes.marks_on(session.data.paintings[0].pair)
        marks.strokes[10:12, 5:100] = upper
        marks.set_clicks([(lower, 0, (100, 30)), (lower, 0, (110, 90))])


def _correct(project):
    with OpenProject(project) as user:
        data, gestures = user.session.data, user.gestures
        data.show(data.pictures[0])
        data.set_condition(data.pictures[:1], "drug µ")
        now = user.segment()
        first, second, third, fourth = (
            middle_of(now.objects.read() == n, now.box) for n in user.largest_objects()[1:5]
        )
        gestures.merge(0, [first, second])
        gestures.reject(0, third)
        gestures.confirm(View(data.image, 0, Box.of_voxel(fourth)))
        gestures.brush(Stroke(0, tuple((60, x) for x in range(40, 70)), (3, 3)))
        user.edit_result(lambda _: edits.set_filters(Filters(smallest=40)))
        user.settle()
        user.click_classes()


def main(archive):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve() / "example"
        folder.mkdir()
        build(folder)
        for path in list(folder.rglob("*")):
            # These name the computer, and can all be done without.
            if path.name == "tensorboard":
                shutil.rmtree(path)
            elif path.suffix == ".lock" or path.name in ("log.txt", "status.json"):
                path.unlink()
            elif path.suffix == ".json":
                path.write_bytes(path.read_bytes().replace(json.dumps(str(folder))[1:-1].encode(), b"/moved/example"))
        np.savez_compressed(folder / "contents.npz", **contents(shutil.copytree(folder, folder.with_name("copy"))))
        shutil.make_archive(archive.removesuffix(".zip"), "zip", folder)


if __name__ == "__main__":
    main(sys.argv[1])
