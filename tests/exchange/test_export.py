import json
import shutil
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import torch
import yaml
from exchange.foreign_packages import write_zip
from training.builders import dense, same_tensors, trainer_of

import affseg
from affseg.cli.main import main
from affseg.network import unet
from affseg.network.exchange.writing import write_package
from affseg.network.model import Model, load_model
from affseg.store.project import Project

from helpers import cells, nuclei

CPU = torch.device("cpu")


def export(*arguments):
    return main(["export", *map(str, arguments)])


def untrained(specimen, choices, **facts):
    """Random weights, with heads that are strong enough to show any mistake."""
    info = trainer_of(dense(specimen), choices).info.model_copy(update=facts)
    network = unet.initialised(info.settings, info.channels, info.outputs).requires_grad_(False)
    network.boundary_head.weight *= 10
    return Model(info, network.state_dict(), CPU)


@pytest.fixture(scope="module")
def package(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "my cells.zip"
    assert export(trained, path) == 0
    return path


@pytest.fixture(params=["2D", "3D", "by plane"])
def case(request, trained, package, tmp_path):
    """A model, its package, and an image (channels, *space) for it."""
    if request.param == "2D":
        return load_model(trained, CPU), package, cells(1).raw[None]
    raw, small = nuclei(1, (16, 80, 80)).raw, {"network.depth": 2}
    if request.param == "3D":
        model, raw = untrained(nuclei(), small, voxel_size=(1, 0.25, 0.25), unit="micrometer"), raw[None]
    else:
        model = untrained(nuclei(), small | {"data.by_plane": True}, channels=2, classes=("größer | als", "dead"))
        raw = np.stack([raw, raw[::-1] // 3])
    write_package(model, tmp_path / "nuclei.zip")
    return model, tmp_path / "nuclei.zip", raw


def test_bioimageio_core_passes_the_package_and_predicts_what_we_do(case):
    import bioimageio.core
    from bioimageio.core.digest_spec import create_sample_for_model

    model, path, raw = case
    description = bioimageio.core.load_description_and_test(path, devices=["cpu"])
    summary = description.validation_summary
    assert summary.status == "passed", summary.format()
    tested = " ".join(detail.name for detail in summary.details)
    assert "test inputs (onnx)" in tested
    assert "test inputs (torchscript)" in tested

    predicted = affseg.predict(model, raw, axes="c" + "zyx"[1 - raw.ndim :])
    ours = predicted.read()[[not name.startswith("shape") for name in predicted.stored.attributes["channel_names"]]]
    assert ours.std() > 0.1
    halos = [getattr(axis, "halo", 0) for axis in description.outputs[0].axes[2:]]
    inner = [slice(halo, n - halo) for halo, n in zip(halos, raw.shape[1:], strict=True)]
    for weights in ("torchscript", "onnx"):
        core = bioimageio.core.create_prediction_pipeline(description, weight_format=weights, devices=["cpu"])
        sample = create_sample_for_model(description, inputs=raw[None].astype(np.float32))
        whole = core.predict_sample_without_blocking(sample, skip_input_padding=True, skip_output_cropping=True)
        assert np.abs(whole.members["prediction"].data[0] - ours).max() < 1e-3
    sample = create_sample_for_model(description, inputs=raw[None].astype(np.float32))
    tiled = core.predict_sample_with_blocking(sample, ns=8)
    # Its tiles see the image mirrored beyond its faces, where we see nothing.
    assert np.abs(tiled.members["prediction"].data[0] - ours)[:, *inner].max() < 1e-3


def test_with_a_torch_that_has_no_torchscript_a_package_holds_onnx_alone(trained, tmp_path, monkeypatch):
    import bioimageio.core

    for name in ("save", "trace", "load"):
        monkeypatch.delattr(torch.jit, name, raising=False)
    assert export(trained, tmp_path / "cells.zip") == 0
    description = bioimageio.core.load_description_and_test(tmp_path / "cells.zip", devices=["cpu"])
    summary = description.validation_summary
    assert summary.status == "passed", summary.format()
    assert "test inputs (onnx)" in " ".join(detail.name for detail in summary.details)
    assert description.weights.torchscript is None


def test_a_package_states_its_offsets_and_has_a_card_and_a_cover(package, trained):
    with zipfile.ZipFile(package) as archive:
        description, card = yaml.safe_load(archive.read("rdf.yaml")), archive.read("README.md").decode()
        assert archive.read(description["covers"][0]).startswith(b"\x89PNG")
    offsets = load_model(trained, CPU).settings.offsets
    assert description["config"]["affseg"]["offsets"] == [*map(list, offsets), "foreground"]
    assert all(str(offset) in card for offset in offsets)
    assert str(trained.parent) not in json.dumps(description) + card


def test_our_package_segments_and_fine_tunes_as_its_project_does_without_trust(package, trained, tmp_path):
    raw, labels = cells(1).raw, cells(1).labels
    shutil.unpack_archive(package, folder := tmp_path / "unpacked")
    expected = affseg.segment(trained, raw).read()
    for path in (package, folder, folder / "rdf.yaml"):
        assert np.array_equal(affseg.segment(path, raw).read(), expected)
    tuned = [
        affseg.train(tmp_path / name, raw, labels, steps=2, start=start, device="cpu").network.state_dict()
        for name, start in (("from package", package), ("from project", trained))
    ]
    assert same_tensors(*tuned)


def test_the_graphs_of_our_package_can_be_imported_as_a_strangers_would(package, trained, tmp_path):
    shutil.unpack_archive(package, folder := tmp_path / "unpacked")
    description = yaml.safe_load((folder / "rdf.yaml").read_bytes())
    del description["config"]["affseg"]["model"]
    (folder / "rdf.yaml").write_text(yaml.safe_dump(description))
    raw = cells(1).raw[:150, :171]
    for trust in (False, True):
        imported = affseg.predict(folder, raw, trust=trust).read()
        np.testing.assert_allclose(imported, affseg.predict(trained, raw).read()[: len(imported)], atol=1e-3)


@pytest.mark.parametrize(("name", "kind"), [("shared.safetensors", []), ("shared", ["--format", "bioimageio"])])
def test_the_watershed_that_was_chosen_in_the_project_goes_with_the_model(trained, tmp_path, name, kind):
    project = shutil.copytree(trained, tmp_path / "project")
    Project(project).update(choices={"segment.threshold": 0.11, "segment.min_size": 77})
    assert export(project, tmp_path / name, *kind) == 0
    exported = load_model(tmp_path / name, CPU)
    assert (exported.settings.segment.threshold, exported.settings.segment.min_size) == (0.11, 77)
    assert same_tensors(exported.network.state_dict(), load_model(trained, CPU).network.state_dict())


def test_exporting_destroys_nothing(trained, tmp_path, capsys):
    project = shutil.copytree(trained, tmp_path / "project")
    (tmp_path / "notes").mkdir()
    for file in ("notes/mine.txt", "taken.safetensors"):
        (tmp_path / file).write_text("mine")
    safetensors.numpy.save_file({"theirs": np.zeros(3)}, tmp_path / "foreign.safetensors")
    write_zip(tmp_path / "thesis.zip", {"draft.txt": "mine"})
    ours = {"config": {"affseg": {"model": "model.safetensors"}}}
    write_zip(tmp_path / "added.zip", {"rdf.yaml": ours, "notes.txt": "mine"})
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    users = ("notes/mine.txt", "foreign.safetensors", "thesis.zip", "added.zip")
    for out, flags, reason in [
        *((name, ["--overwrite"], "holds other things") for name in users),
        ("taken.safetensors", [], "exists already"),
        ("notes", ["--overwrite", "--format=bioimageio"], "holds other things"),
        ("project", ["--overwrite"], "in use"),
        ("project/best.safetensors", ["--overwrite"], "in use"),
        ("model.zip", ["--format=affseg"], "named like"),
    ]:
        assert export(project, tmp_path / out, *flags) == 2
        assert reason in capsys.readouterr().err
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before
    assert export(project, tmp_path / "taken.safetensors", "--overwrite") == 0


@pytest.mark.parametrize("library", ["onnx", "yaml"])
def test_without_the_extra_the_way_to_install_it_is_named(trained, tmp_path, monkeypatch, capsys, library):
    monkeypatch.setitem(sys.modules, library, None)
    assert export(trained, tmp_path / "model.zip") == 2
    assert 'pip install "napari-affseg[bioimageio]"' in capsys.readouterr().err
    assert export(trained, tmp_path / "model.safetensors") == 0
    assert [file.name for file in tmp_path.iterdir()] == ["model.safetensors"]
