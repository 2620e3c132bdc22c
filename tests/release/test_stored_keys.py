"""Jobs, results, copies and checkpoints are found again by hashes. These are the values that format 1 gave."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from exchange.foreign_packages import tiles, torch_em_files, write_zip

from affseg.annotation.pair import Pair
from affseg.annotation.survey import Survey
from affseg.geometry import Box
from affseg.inference.affinity_format import AffinityHints
from affseg.inference.precomputed import PrecomputedAffinities
from affseg.inference.region import Region
from affseg.network.devices import CPU
from affseg.network.model import load_model
from affseg.pipelines.datatypes import TrainingData
from affseg.pipelines.models import open_model
from affseg.pipelines.project import record_data
from affseg.pipelines.result_store import results_folder_of
from affseg.pipelines.segment import PredictTask, SegmentTask
from affseg.progress import NO_MONITOR
from affseg.store.keys import key_of
from affseg.store.opening import as_image, as_labels
from affseg.store.project import Project


def test_the_results_of_a_large_image_are_looked_for_where_they_were_put(tmp_path):
    """The example is small enough to be read whole, while a large image is known by a sample of its voxels."""
    image = as_image(np.add.outer(np.arange(2100, dtype=np.uint16), 7 * np.arange(2300, dtype=np.uint16)))
    assert results_folder_of(Project(tmp_path), image).name == "image-4f6d5ea3ae38"


def test_a_job_with_a_model_of_format_1_keeps_the_key_by_which_it_is_resumed(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    region = Region(load_model(tmp_path / "cells.safetensors", CPU), as_image(np.eye(64, dtype=np.uint8)))
    assert region.key == "9c353b318562f0666d87762d5043e8ca5cfd3a458d86806a1d5f1c523640b6a3"


def test_what_a_job_makes_is_part_of_its_key():
    assert key_of("a", SegmentTask(True)).startswith("2f86936987d300b2")
    assert key_of("a", PredictTask("uint8")).startswith("4b0ed3adb72f0453")
    assert key_of([slice(0, 5), slice(None)]).startswith("8be60a9a65b25d30")


def test_a_job_on_precomputed_affinities_keeps_its_key():
    model = PrecomputedAffinities(
        AffinityHints.parse("foreground (-1,0) (0,-1)", "boundary"), {"segment.threshold": 0.4}
    )
    assert model.identity.startswith("31b84b4c70916167")


def test_a_job_with_a_bioimageio_package_keeps_its_key(tmp_path, monkeypatch):
    package = write_zip(tmp_path / "model.zip", torch_em_files("pytorch_state_dict"))
    model = open_model(package, {}, "cpu", trust=True)
    # The bytes that torch saves differ from one version to the next.
    monkeypatch.setattr("affseg.inference.packaged.key_of", lambda weights, *others: key_of(*others))
    assert model.identity.startswith("f03c03b8ac03c97a")


def test_the_checksum_of_labels_and_the_name_of_a_copy_stay(tmp_path):
    raw = as_image(tiles(gap=18))
    pair, project = Pair(raw, as_labels(tiles(gap=18), like=raw)), Project(tmp_path)
    assert Survey([pair], NO_MONITOR).checksum == 3795408158
    record_data(project, TrainingData([pair]), NO_MONITOR)
    assert (project.copies / "raw-bc3f7d686686.zarr").exists()


def test_a_key_does_not_depend_on_the_name_of_a_class():
    class Roi(Box):
        pass

    @dataclass
    class Unnamed:
        value: int

    assert key_of(Roi((0,), (4,))) == key_of("Box(start=(0,), stop=(4,))")
    with pytest.raises(AttributeError, match="key_name"):
        key_of(Unnamed(1))
