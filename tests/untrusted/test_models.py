"""Model files that are damaged, or declare what they do not hold. No size that is named here is ever allocated."""

import random
import shutil

import numpy as np
import pytest
import torch
from untrusted.mutations import mutate_file, opens_or_is_refused, read_plainly, restate, seeds, write_plainly

import affseg
from affseg.errors import InputError
from affseg.network import unet
from affseg.network.model import Model, ModelInfo, load_model
from affseg.settings.choices import apply
from affseg.settings.schema import Settings
from affseg.store import limits
from affseg.store.records import NewerFormat

from helpers import cells, nuclei

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        ("settings.network.width", 10**9, "network.width"),
        ("settings.network.width", 256, "do not fit"),
        ("settings.network.depth", 10**9, "network.depth"),
        ("settings.network.stem", [2] * 7, "axes"),
        ("settings.targets.long_offsets", [[0, 10**6]], "long_offsets"),
        ("channels", 10**12, "channels"),
        ("channels", 10**400, "too large"),
        ("picked_channels", [0] * 1000, "channels"),
        ("classes", ["a"] * 1000, "classes"),
        ("voxel_size", [0, 1], "voxel size"),
        ("voxel_size", [float("nan"), 1], "voxel size"),
        ("voxel_size", [1], "voxel size"),
        ("unit", "furlong", "unit"),
        ("contrast", [[0.1, float("nan")]], "contrast"),
        ("contrast", [[0.1, 0.1]] * 2, "channels"),
        ("appearance", [[[0, 1], [0, 1], [0, 1]]], "appearance"),
        ("channel_names", ["a" * 1000], "name"),
        ("diameter", -3, "diameter"),
        ("format_version", "one", "format version"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_model_that_declares_the_impossible_is_refused(model, place, value, cause):
    restate(model, {place: value})
    with pytest.raises(InputError, match=f"is damaged .*{cause}"):
        load_model(model, CPU)


@pytest.mark.parametrize(
    "choices",
    [
        {"network.depth": 6, "network.pooling": [(9, 9)] * 5, "network.kernels": [(1, 1)] * 6},
        {"network.depth": 6, "network.pooling": [(3, 3)] * 5, "network.kernels": [(9, 9)] * 6},
        {"targets.long_offsets": [(-2, n) for n in range(200)]},
    ],
    ids=["pooling", "halo", "offsets"],
)
def test_a_small_network_that_would_need_all_the_memory_is_refused(tmp_path, choices):
    settings = apply(Settings(), {"network.width": 2, "network.growth": 1} | choices)
    info = ModelInfo(settings=settings, channels=1, voxel_size=(1, 1))
    Model(info, unet.initialised(settings, 1).state_dict(), CPU).save(path := tmp_path / "small.safetensors")
    with pytest.raises(InputError, match="the limit"):
        load_model(path, CPU)


@pytest.mark.parametrize("size", [1e-300, 1e300])
def test_an_absurd_voxel_size_is_not_resampled_to(model, size):
    raw = cells().raw[:32, :32]
    expected = affseg.predict(model, raw).read()
    restate(model, {"voxel_size": [size, size], "unit": None})
    assert np.array_equal(affseg.predict(model, raw, voxel_size=(2, 2)).read(), expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda a: a * np.nan, "not finite"), (lambda a: a.astype("f2"), "do not fit"), (lambda a: a[1:], "do not fit")],
)
def test_weights_that_cannot_be_used_are_refused(model, change, cause):
    arrays, facts = read_plainly(model)
    write_plainly(model, arrays | {"stem.bias": change(arrays["stem.bias"])}, facts)
    with pytest.raises(InputError, match=cause):
        load_model(model, CPU)


@pytest.mark.parametrize(("old", "new"), [(None, None), (b'step\\": 3', b'step\\": 7')], ids=["weights", "facts"])
def test_one_changed_byte_is_noticed(model, old, new):
    load_model(model, CPU).save(model)
    content = model.read_bytes()
    model.write_bytes(content.replace(old, new) if old else content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])
    with pytest.raises(InputError, match="checksum"):
        load_model(model, CPU)


def test_a_projects_damaged_model_is_to_be_restored_by_training(project):
    (project / "best.safetensors").write_bytes(bytes(64))
    with pytest.raises(InputError, match=r"is damaged .* Train the project again"):
        load_model(project, CPU)


def test_a_newer_model_is_not_called_damaged_whatever_its_checksum(model):
    restate(model, {"format_version": 3, "crc32": 0})
    with pytest.raises(NewerFormat):
        load_model(model, CPU)


def test_a_huge_file_or_header_is_not_read(model, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENSOR_BYTES", 1000)
    with pytest.raises(InputError, match="more than 1,000 bytes"):
        load_model(model, CPU)
    model.write_bytes((2**40).to_bytes(8, "little") + b"{}")
    with pytest.raises(InputError, match="not a safetensors file"):
        load_model(model, CPU)


@pytest.mark.parametrize("seed", seeds(30))
def test_a_mutated_model_segments_or_is_refused(pristine, tmp_path, seed):
    name, raw = ("cells", cells().raw[:40, :40]) if seed % 4 else ("nuclei", nuclei().raw[:4, :24, :24])
    path = shutil.copyfile(pristine / f"{name}.safetensors", tmp_path / "model.safetensors")
    with opens_or_is_refused(mutate_file(path, random.Random(seed))):
        assert affseg.segment(path, raw, device="cpu").read().shape == raw.shape
