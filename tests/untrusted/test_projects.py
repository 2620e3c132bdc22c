"""Projects that are damaged, or were made to do harm. The harm here is to make a file in the test's own folder."""

import contextlib
import os
import pickle
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from headless import HeadlessUser
from untrusted.mutations import mutate_file, opens_or_is_refused, restate, seeds

import affseg
from affseg.errors import InputError, explain
from affseg.inference.result import open_segmentation
from affseg.progress import NO_MONITOR
from affseg.session.session import Session
from affseg.store.curves import read_curves
from affseg.store.opening import as_image
from affseg.store.project import Project
from affseg.store.snapshots import list_snapshots, read_snapshot
from affseg.training.checkpoints import last_checkpoint

from helpers import write_zarr

needs_links = pytest.mark.skipif(os.name == "nt", reason="Links need rights on Windows.")
ARRAYS = ["annotations/*/labels/0", "annotations/*/classes/0", "results/*/*/fragments/0", "snapshots/*/raw/0"]
#: How the sentence for a failure that is not the input's begins.
FAILURES = tuple(explain(error)[:20] for error in (KeyError(), MemoryError()))


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def one(folder, pattern):
    return min(folder.glob(pattern))


def chunks_of(array):
    return [file for file in array.rglob("[0-9]*") if file.is_file()]


def look_at_arrays(folder):
    with contextlib.closing(Session(folder)) as session:
        for painting in session.data.paintings:
            painting.pair.labels.read(), painting.pair.mask.read()
            if marks := session.data.classes.marks_on(painting.pair):
                marks.read_codes(marks.raw.box, 0)
        for pair in session.data.training:
            pair.read_codes(pair.raw.box, 0)
    for result in folder.glob("results/*/segmentation-*"):
        open_segmentation(result, as_image(folder.parent / "cells.tif")).objects.read()
    list(map(read_snapshot, list_snapshots(folder / "snapshots")))


def look_as_the_window_does(folder):
    with HeadlessUser(folder) as user:
        results = user.session.results
        user.session.data.show(next(iter(user.session.data.pictures), None))
        jobs = (user.session.model.load_job, results.index_job, results.reopen_job, results.agglomerate_job)
        user.settle(lambda: not any(job.is_running for job in jobs))
        assert not any(error.startswith(FAILURES) for error in user.log.errors), user.log.errors
        if corrected := user.objects.result:
            corrected.objects.read()


@pytest.mark.parametrize("array", [*ARRAYS, "data/raw*/0"])
def test_no_array_is_unpickled(project, tmp_path, array):
    restate((array := one(project, array)) / ".zarray", {"compressor": {"id": "pickle"}})
    for chunk in chunks_of(array):
        chunk.write_bytes(pickle.dumps(Touching(tmp_path / "it ran")))
    with pytest.raises(InputError, match="codec 'pickle'"):
        look_at_arrays(project)
    assert not (tmp_path / "it ran").exists()


@pytest.mark.parametrize(
    ("version", "changes"),
    [
        (2, {"filters": [{"id": "pickle"}]}),
        (2, {"compressor": [["id", "pickle"]]}),
        (2, {"filters": [[["id", "pickle"]]]}),
        (3, {"codecs.1": {"name": "numcodecs.zlib", "configuration": {"id": "pickle"}}}),
        (3, {"codecs": [{"name": "sharding_indexed", "configuration": {"codecs": ["numcodecs.pickle"]}}]}),
    ],
)
def test_a_codec_is_found_wherever_it_is_named(tmp_path, version, changes):
    write_zarr(tmp_path, np.ones((8, 8), "u1"), zarr_format=version)
    restate(tmp_path / (".zarray" if version == 2 else "zarr.json"), changes)
    with pytest.raises(InputError, match=r"pickle.* can run code"):
        affseg.open_image(tmp_path)


@pytest.mark.parametrize("array", ARRAYS)
@pytest.mark.parametrize("key", ["shape", "chunks"])
def test_an_array_that_declares_a_vast_size_is_refused(project, array, key):
    path = one(project, array) / ".zarray"
    restate(path, {f"{key}.{axis}": 2**24 if key == "shape" else 2**13 for axis in (0, 1)})
    with pytest.raises(InputError):
        look_at_arrays(project)


def test_a_chunk_that_declares_more_than_a_chunk_is_not_unpacked(project):
    chunk = chunks_of(one(project, ARRAYS[0]))[0]
    content = chunk.read_bytes()
    chunk.write_bytes(content[:4] + (2**30).to_bytes(4, "little") + content[8:])
    with pytest.raises(InputError, match="holds more than a chunk"):
        look_at_arrays(project)


def test_a_checkpoint_that_only_declares_its_network_is_refused(project):
    restate(one(project, "checkpoints/*"), {"model.settings.network.width": 256})
    with pytest.raises(InputError, match="damaged"):
        last_checkpoint(project / "checkpoints", NO_MONITOR)


@needs_links
@pytest.mark.parametrize("part", ["data", "log.txt", "pretraining", "annotations/*/labels/0/0", "results/*"])
def test_nothing_is_written_or_deleted_through_a_link(project, tmp_path, part):
    (project / "log.txt").touch()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    link = one(project, part)
    link.symlink_to(target := link.rename(elsewhere / "part"))
    if target.is_dir():
        write_zarr(target / "precious.zarr", np.ones((2, 2)))
    before = {file: file.read_bytes() for file in elsewhere.rglob("*") if file.is_file()}
    for use in (Session, lambda folder: affseg.train(folder, steps=1, device="cpu")):
        with pytest.raises(InputError, match="is a link"):
            use(project)
    assert {file: file.read_bytes() for file in elsewhere.rglob("*") if file.is_file()} == before


@needs_links
def test_the_users_own_links_may_stay_and_are_not_copied(project, tmp_path):
    (tmp_path / "private").write_text("secret")
    (project / "notes").symlink_to(tmp_path / "private")
    with HeadlessUser(project) as user:
        user.session.data.save_as(tmp_path / "copy", {})
        assert user.finish(user.session.data.save_as_job) is None
        assert not (tmp_path / "copy" / "notes").exists()


def test_labels_outside_the_project_are_never_painted_on(project):
    painting = one(project, "annotations/*/labels").parent
    shutil.copytree(painting, project.parent / "elsewhere")
    escaping = project / "annotations" / ".." / ".." / "elsewhere" / "labels"
    restate(project / "project.json", {"training.0.labels": {"source": {"path": str(escaping)}}})
    assert Project(project).painting_of(Project(project).manifest.training[0]) is None


@pytest.mark.parametrize("seed", seeds(12))
def test_a_mutated_project_opens_or_is_refused(project, seed):
    rng, kinds = random.Random(seed), {}
    for file in sorted(file for file in project.rglob("*") if file.is_file()):
        # Each kind of file is as likely as any other, however many there are of it.
        parts = file.relative_to(project).parts
        kinds.setdefault((parts[0], re.sub(r"\d+", "", parts[-1])), []).append(file)
    done = mutate_file(rng.choice(rng.choice([*kinds.values(), *[[project / "project.json"]] * 4])), rng)
    for look in (
        look_at_arrays,
        look_as_the_window_does,
        lambda folder: read_curves(folder / "curves.csv"),
        lambda folder: affseg.train(folder, steps=1, device="cpu"),
    ):
        with opens_or_is_refused(done):
            look(project)
