"""The main job through the installed command. `scripts/versions.py` also runs it with other versions of everything."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
import yaml

import affseg

from helpers import cells


def run(*arguments):
    command = [shutil.which("affseg", path=Path(sys.executable).parent), *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_training_segmenting_measuring_and_sharing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seen, unseen = cells(), cells(1)
    tifffile.imwrite("cells.tif", seen.raw)
    tifffile.imwrite("labels.tif", seen.labels, compression="lzw")
    tifffile.imwrite("other.tif", unseen.raw)

    run("train", "project", "--raw=cells.tif", "--labels=labels.tif", "--steps=10", "--device=cpu")
    run("segment", "project", "other.tif", "objects.zarr")
    objects = affseg.open_labels("objects.zarr").read()
    assert affseg.evaluate(objects, unseen.labels).ap50 > 0.6
    assert affseg.evaluate(affseg.segment("general", "other.tif"), unseen.labels).ap50 > 0.6

    run("measure", "objects.zarr", "table.csv", "--raw=other.tif")
    assert len(pd.read_csv("table.csv")) == len(np.unique(objects[objects > 0]))

    run("export", "project", "cells.zip")
    assert np.array_equal(affseg.segment("cells.zip", "other.tif").read(), objects)

    # Without our own model file, the package is read as another program's, and its ONNX is run.
    with zipfile.ZipFile("cells.zip") as archive:
        archive.extractall("foreign")
    description = yaml.safe_load(Path("foreign/rdf.yaml").read_text())
    del description["config"]["affseg"]["model"]
    Path("foreign/rdf.yaml").write_text(yaml.safe_dump(description))
    Path("foreign/model.safetensors").unlink()
    assert affseg.evaluate(affseg.segment("foreign", "other.tif"), objects).ap50 > 0.6
