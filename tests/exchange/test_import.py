import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import torch
from exchange.foreign_packages import (
    ARCHITECTURE,
    OFFSETS,
    as_npy,
    same_objects,
    saved,
    tiles,
    torch_em_files,
    write_zip,
)
from hypothesis import given
from hypothesis import strategies as st

import affseg
from affseg.cli.main import main
from affseg.errors import InputError
from affseg.inference import packaged
from affseg.network.exchange.onnx_graphs import onnx_runtime
from affseg.network.exchange.tiling import AxisTiling
from affseg.pipelines.models import open_model
from affseg.progress import NO_MONITOR
from affseg.store.opening import as_image

from helpers import cells, nuclei, write_zarr

LABELS = tiles((96, 120), gap=18)


def package_of(tmp_path, *kinds, **changes):
    return write_zip(tmp_path / "stranger.zip", torch_em_files(*kinds, **changes))


def modern_package(tmp_path, network, size, halo, *, lost=0, axes="yx", before=(), after=(), kind="torchscript"):
    """Of format 0.5, for two channels. Its four outputs are said to be affinities."""
    ndim, sides = len(axes), (size["min"] if isinstance(size, dict) else size,) * len(axes)
    example = torch.rand(1, 2, *sides, generator=torch.Generator().manual_seed(0))

    def tensor(name, channels, space, **more):
        channel = {"type": "channel", "channel_names": [f"c{n}" for n in range(channels)]}
        described = [{"type": "batch"}, channel, *({"type": "space", "id": a, **space(a)} for a in axes)]
        return {"id": name, "axes": described, "test_tensor": {"source": f"{name}.npy"}, **more}

    def result(axis):
        return {"size": {"tensor_id": "raw", "axis_id": axis, "offset": -lost}, **({"halo": halo} if halo else {})}

    offsets = [*(-np.eye(ndim, dtype=int)).tolist(), *([0] * (ndim - 1) + [-n] for n in (3, 5))][:4]
    version = {"torchscript": {"pytorch_version": "2.5"}, "onnx": {"opset_version": 17}}[kind]
    description = {
        "format_version": "0.5.5",
        "type": "model",
        "name": "stranger",
        "config": {"affseg": {"offsets": offsets, "polarity": "inside"}},
        "inputs": [tensor("raw", 2, lambda _: {"size": size}, preprocessing=list(before))],
        "outputs": [tensor("out", 4, result, postprocessing=[{"id": "sigmoid"}, *after])],
        "weights": {kind: {"source": "weights.bin", **version}},
    }
    tests = {"raw.npy": as_npy(example.numpy()), "out.npy": as_npy(network(example).sigmoid().numpy())}
    weights = saved(network, kind, example, free=())
    return write_zip(tmp_path / "modern.zip", {"rdf.yaml": description, "weights.bin": weights, **tests})


def pooling_network(ndim=2, padding=1):
    """It sees at most 4 voxels far. Without padding it loses 3 at each end."""
    convolution, pool = (torch.nn.Conv2d, torch.nn.MaxPool2d) if ndim == 2 else (torch.nn.Conv3d, torch.nn.MaxPool3d)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = convolution(2, 4, 3, padding=padding), pool(2), convolution(4, 4, 3, padding=padding)
    return torch.nn.Sequential(*layers, torch.nn.Upsample(scale_factor=2)).requires_grad_(False)


def two_channels(raw):
    """With a slope, so that no tile has the statistics of the whole."""
    return np.stack([raw, raw[::-1] / 4]).astype(np.float32) * np.linspace(0.002, 0.02, raw.shape[-1], dtype=np.float32)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(packaged, "_PREFERRED", {2: (24, 32), 3: (16, 24, 24)})


@pytest.mark.parametrize("kind", ["onnx", "torchscript", "pytorch_state_dict"])
def test_a_torch_em_model_finds_the_objects_and_needs_trust_unless_it_is_onnx(tmp_path, kind, small_tiles):
    path = package_of(tmp_path, kind)
    if kind != "onnx":
        with pytest.raises(InputError, match=r"holds code.*--trust"):
            affseg.segment(path, LABELS)
    assert same_objects(affseg.segment(path, LABELS, trust=kind != "onnx").read(), LABELS)


def test_no_code_runs_without_trust(tmp_path, capsys):
    files, trace = torch_em_files("pytorch_state_dict", "onnx"), tmp_path / "it ran"
    files["edges.py"] = f"open({str(trace)!r}, 'w').close()\n{ARCHITECTURE}"
    both = write_zip(tmp_path / "both.zip", files)
    del files["onnx.bin"]
    code, raw = write_zip(tmp_path / "code.zip", files), write_zarr(tmp_path / "raw.zarr", LABELS)
    assert main(["segment", str(both), str(raw), str(tmp_path / "a.tif")]) == 0
    assert main(["segment", str(code), str(raw), str(tmp_path / "b.tif")]) == 2
    assert main(["train", str(tmp_path / "p"), f"--raw={raw}", f"--labels={raw}", f"--from={code}", "--steps=1"]) == 2
    assert "cannot be trained further" in capsys.readouterr().err
    assert not trace.exists()
    assert main(["segment", str(code), str(raw), str(tmp_path / "b.tif"), "--trust"]) == 0
    assert trace.exists()
    assert same_objects(affseg.open_labels(tmp_path / "b.tif").read(), LABELS)


def test_torchscript_runs_without_torchs_public_loader_and_without_any_the_file_is_not_blamed(tmp_path, monkeypatch):
    path = package_of(tmp_path, "torchscript")
    monkeypatch.delattr(torch.jit, "load", raising=False)
    assert same_objects(affseg.segment(path, LABELS, trust=True).read(), LABELS)
    monkeypatch.delattr(torch.jit._serialization, "load")
    with pytest.raises(InputError, match=r"TorchScript, which torch \S+ cannot run"):
        affseg.segment(path, LABELS, trust=True)


def test_what_a_package_does_not_state_is_asked_of_the_user(tmp_path):
    path = package_of(tmp_path, "onnx", config={}, test_outputs=[])
    with pytest.raises(InputError, match="Give the offsets"):
        affseg.segment(path, LABELS)
    with pytest.raises(InputError, match="one channel more"):
        affseg.segment(path, LABELS, offsets=OFFSETS)
    assert same_objects(
        affseg.segment(path, LABELS, offsets=["foreground", *OFFSETS], polarity="boundary").read(), LABELS
    )


@pytest.mark.parametrize("config", [{"mws": {"offsets": OFFSETS}}, {"mws_offsets": OFFSETS}])
def test_without_test_tensors_the_convention_gives_the_polarity(tmp_path, config):
    path = package_of(tmp_path, "onnx", config=config, test_outputs=[])
    assert same_objects(affseg.segment(path, LABELS).read(), LABELS)


def test_a_foreground_that_is_an_output_of_its_own_is_used(tmp_path):
    class Apart(torch.nn.Module):
        def forward(self, raw):
            return raw * 0, (raw > 0).float(), torch.cat([(raw == raw.roll(1, axis)).float() for axis in (2, 3)], 1)

    files = torch_em_files("torchscript", config={"mws": {"offsets": OFFSETS[:2]}}, test_outputs=[])
    (output,) = files["rdf.yaml"]["outputs"]
    files["rdf.yaml"]["outputs"] = [
        output | {"name": name, "shape": output["shape"] | {"scale": [1, channels, 1, 1]}}
        for name, channels in (("lsds", 1), ("fgbg", 1), ("affinities", 2))
    ]
    files["torchscript.bin"] = saved(Apart(), "torchscript", torch.zeros(1, 1, 32, 32))
    assert same_objects(affseg.segment(write_zip(tmp_path / "m.zip", files), LABELS, trust=True).read(), LABELS)


@pytest.mark.parametrize("channels", [1, 2])
def test_a_model_that_gives_a_boundary_map_is_segmented_as_such(tmp_path, channels):
    class Maps(torch.nn.Module):
        def forward(self, raw):
            around = [sign * torch.nn.functional.max_pool2d(sign * raw, 3, 1, 1) for sign in (1, -1)]
            return torch.cat([(raw > 0).float(), (around[0] != around[1]).float()][-channels:], 1)

    truth = LABELS if channels == 2 else tiles((96, 120))
    files = torch_em_files("onnx", config={})
    files["rdf.yaml"]["outputs"][0]["shape"]["scale"][1] = channels
    files["onnx.bin"] = saved(Maps(), "onnx", torch.zeros(1, 1, 32, 32))
    files["test_output.npy"] = as_npy(Maps()(torch.from_numpy(np.float32(truth))[None, None]).numpy())
    assert affseg.evaluate(affseg.segment(write_zip(tmp_path / "m.zip", files), truth), truth).ap[0.7] == 1


def test_a_2d_model_links_the_planes_of_a_volume(tmp_path):
    volume = tiles((3, 64, 80), gap=18)
    assert same_objects(affseg.segment(package_of(tmp_path, "onnx"), volume, axes="zyx").read(), volume)


@pytest.mark.parametrize(
    ("axes", "before", "after"),
    [
        ("yx", [("clip", {"axes": ["y", "x"], "max_percentile": 80})], [("softmax", {"axis": "channel"})]),
        ("yx", [("fixed_zero_mean_unit_variance", {"axis": "channel", "mean": [1, 2], "std": [3, 4]})], []),
        ("yx", [("scale_linear", {"axis": "channel", "gain": [2, 3], "offset": 1})], [("scale_linear", {"gain": 0.5})]),
        ("zyx", [("zero_mean_unit_variance", {"axes": ["channel", *"zyx"]})], [("binarize", {"threshold": 0.5})]),
        ("zyx", [("scale_range", {"axes": ["y", "x"], "min_percentile": 5}), ("clip", {"min": 0.1, "max": 0.7})], []),
    ],
)
def test_tiles_with_a_packages_processing_give_what_bioimageio_core_does_in_one_piece(
    tmp_path, small_tiles, axes, before, after
):
    import bioimageio.core
    from bioimageio.core.digest_spec import create_sample_for_model

    before, after = ([{"id": name, "kwargs": options} for name, options in steps] for steps in (before, after))
    network, size = pooling_network(len(axes)), {"min": 12, "step": 2}
    path = modern_package(tmp_path, network, size, 4, axes=axes, before=before, after=after)
    raw = two_channels(cells().raw[:70, :90] if axes == "yx" else nuclei(1, (20, 40, 40)).raw)
    description = bioimageio.core.load_model_description(path, perform_io_checks=False)
    with bioimageio.core.create_prediction_pipeline(description, devices=["cpu"]) as core:
        sample = create_sample_for_model(description, inputs=raw[None])
        theirs = core.predict_sample_without_blocking(sample, skip_input_padding=True, skip_output_cropping=True)
    ours = affseg.predict(path, raw, axes="c" + axes, trust=True).read()[:4]
    assert (np.abs(ours - theirs.members["out"].data[0].to_numpy()) > 1e-4).mean() < 1e-4


@pytest.mark.parametrize(("size", "kind"), [(22, "torchscript"), ({"min": 22, "step": 2}, "onnx")])
def test_a_network_of_one_size_and_without_padding_leaves_no_seams(tmp_path, size, kind):
    network, raw = pooling_network(padding=0), two_channels(cells().raw[:50, :70])
    path = modern_package(tmp_path, network, size, 0, lost=6, kind=kind)
    whole = network(torch.from_numpy(np.pad(raw, [(0, 0), (3, 3), (3, 3)], "symmetric"))[None]).sigmoid()[0]
    np.testing.assert_allclose(affseg.predict(path, raw, axes="cyx", trust=True).read()[:4], whole, atol=1e-5)


@given(st.integers(1, 40), st.integers(0, 9), st.integers(0, 9), st.integers(0, 5), st.integers(1, 150), st.data())
def test_windows_have_valid_sizes_and_keep_each_voxel_once_and_clear_of_the_halo(
    least, step, halo, shrink, length, data
):
    side = AxisTiling(least + 2 * (halo + shrink) * (step == 0), step, halo, shrink)
    wanted = range(start := data.draw(st.integers(0, length - 1)), data.draw(st.integers(start + 1, length)))
    windows = list(side.spans(wanted, length, 30))
    assert [voxel for window in windows for voxel in window.output] == list(wanted)
    for window in windows:
        assert len(window.input) in [side.least + n * step for n in range(200)]
        assert (window.input.start + shrink) % side.grid == 0
        assert window.input.start + shrink <= max(window.output.start - halo, 0)
        assert window.input.stop - shrink >= min(window.output.stop + halo, length)


def test_a_model_that_is_sent_to_a_worker_is_the_same_there(tmp_path):
    model, image = open_model(package_of(tmp_path, "torchscript"), {}, "cpu", trust=True), as_image(LABELS)
    sent = pickle.loads(pickle.dumps(model))
    assert sent.identity == model.identity != model.adjusted({"segment.min_size": 99}).identity
    here, there = (one.get_predictor(image, NO_MONITOR).predict(image.box, 0).values for one in (model, sent))
    assert np.array_equal(here, there)


def test_a_zipped_folder_and_addresses_of_files_that_are_there_are_read(tmp_path):
    files = torch_em_files("onnx", weights={"onnx": {"source": "https://zoo.invalid/files/onnx.bin/content"}})
    path = write_zip(tmp_path / "model.zip", {f"my model/{name}": content for name, content in files.items()})
    assert same_objects(affseg.segment(path, LABELS).read(), LABELS)


def _output(**changes):
    return [torch_em_files()["rdf.yaml"]["outputs"][0] | changes]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"weights": {"onnx": {"source": "../onnx.bin"}}}, "outside it"),
        ({"weights": {"onnx": {"source": "C:\\onnx.bin"}}}, "outside it"),
        ({"weights": {"onnx": {"source": "https://zoo.invalid/weights.onnx"}}}, "Nothing is downloaded"),
        ({"weights": {"onnx": {"source": "onnx.bin", "sha256": "0" * 64}}}, "checksum"),
        ({"weights": {"onnx": {"source": "edges.py"}}}, "cannot be loaded"),
        ({"weights": {"keras_hdf5": {"source": "onnx.bin"}}}, "keras_hdf5"),
        ({"type": "dataset"}, "does not describe"),
        ({"format_version": "0.9.0"}, "format version"),
        ({"inputs": [{"axes": "bcyx"}]}, "lacks 'shape'"),
        ({"outputs": _output(halo=[0, 0, 10**6, 10**6])}, "too large"),
        ({"outputs": _output(shape={"scale": [1, 5, 0.5, 0.5], "offset": [0] * 4})}, "voxels of its input"),
        ({"outputs": _output(shape={"scale": [1, 7, 1, 1], "offset": [0] * 4})}, "not what it describes"),
        ({"outputs": _output(postprocessing=[{"name": "scale_range"}])}, "scale_range"),
    ],
)
def test_a_package_that_cannot_be_used_is_refused_with_the_reason(tmp_path, changes, reason):
    with pytest.raises(InputError, match=reason):
        affseg.segment(package_of(tmp_path, "onnx", **changes), LABELS)


def test_a_zip_that_leaves_its_folder_or_swells_is_refused(tmp_path):
    files, path = torch_em_files("onnx"), tmp_path / "inner" / "model.zip"
    path.parent.mkdir()
    laughs = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
    for change, reason in [
        ({"../escaped.txt": "x"}, "outside it"),
        ({"onnx.bin": bytes(2**26 + 1)}, "more than 67,108,864 bytes"),
        ({"rdf.yaml": laughs}, "without end"),
        ({"rdf.yaml": "weights: !!python/name:os.getcwd"}, "cannot be read"),
    ]:
        with pytest.raises(InputError, match=reason):
            affseg.segment(write_zip(path, files | change), LABELS, trust=True)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="damaged"):
        affseg.segment(path, LABELS)
    zipfile.ZipFile(path, "w").close()
    with pytest.raises(InputError, match="not a bioimage"):
        affseg.segment(path, LABELS)
    assert list(tmp_path.rglob("*.*")) == [path]


@pytest.mark.skipif(os.name == "nt", reason="Links need rights on Windows.")
def test_a_link_out_of_a_packages_folder_is_not_followed(tmp_path):
    shutil.unpack_archive(package_of(tmp_path, "onnx"), folder := tmp_path / "model")
    (folder / "onnx.bin").rename(tmp_path / "elsewhere")
    (folder / "onnx.bin").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="outside it"):
        affseg.segment(folder, LABELS)


def test_onnx_runtime_is_told_to_report_to_nobody_before_it_starts(monkeypatch):
    onnx_runtime()
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    onnx_runtime()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
