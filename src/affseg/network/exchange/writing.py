"""Writing a model as a bioimage.io package."""

import hashlib
import io
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from affseg.geometry import with_z
from affseg.network.exchange import model_card
from affseg.network.exchange.package import DESCRIPTION, OWN_CONFIG, OWN_CONFIG_VERSION, is_zip, library
from affseg.network.exchange.portable import INPUT, ONNX_OPSET, OUTPUT, Interface, to_onnx, to_torchscript
from affseg.network.model import Model, ModelInfo
from affseg.progress import NO_MONITOR, Monitor
from affseg.settings import layout
from affseg.store.atomic import replacing, scratch_beside, write_bytes

#: A version that leaves authors and licence to be added later. They are not ours to make up.
_SPECIFICATION = "0.5.5"
_MODEL, _SCRIPT, _ONNX = "model.safetensors", "weights.pt", "weights.onnx"
_TEST_INPUT, _TEST_OUTPUT, _COVER, _CARD = "test_input.npy", "test_output.npy", "cover.png", "README.md"
WRITTEN_FILES = {DESCRIPTION, _MODEL, _SCRIPT, _ONNX, _TEST_INPUT, _TEST_OUTPUT, _COVER, _CARD}


def write_package(model: Model, path: Path, monitor: Monitor = NO_MONITOR) -> None:
    """Write a zip, or without that suffix a folder. Its name is also the model's."""
    yaml = library("yaml")
    name = _allowed_name(path.stem)
    files = {_ONNX: to_onnx(model)}
    if script := to_torchscript(model):
        files[_SCRIPT] = script
    monitor.check()
    raw, output = model_card.worked_example(model)
    with scratch_beside(path) as scratch:
        model.save(scratch)
        files[_MODEL] = scratch.read_bytes()
    files[_TEST_INPUT], files[_TEST_OUTPUT] = _as_npy(raw), _as_npy(output)
    files[_COVER] = model_card.cover(raw, output, model.settings.ndim)
    files[_CARD] = model_card.model_card(name, model.info).encode()
    files[DESCRIPTION] = yaml.safe_dump(_description(name, model.info, files), sort_keys=False).encode()
    monitor.check()
    if is_zip(path):
        write_bytes(path, _zipped(files))
    else:
        with replacing(path) as scratch:
            for file, content in files.items():
                write_bytes(scratch / file, content)


def _description(name: str, info: ModelInfo, files: dict[str, bytes]) -> dict[str, Any]:
    def described(file: str) -> dict[str, str]:
        return {"source": file, "sha256": hashlib.sha256(files[file]).hexdigest()}

    interface = Interface.of(info)
    offsets = [*map(list, interface.offsets), "foreground"] if info.can_segment else []
    kinds = ["affinities", "instance-segmentation"] if info.can_segment else ["counting"]
    weights = {"onnx": {**described(_ONNX), "opset_version": ONNX_OPSET}}
    if _SCRIPT in files:
        weights["torchscript"] = {**described(_SCRIPT), "pytorch_version": str(torch.__version__).partition("+")[0]}
        # The specification allows only one kind of weights without a parent.
        weights["onnx"]["parent"] = "torchscript"
    return {
        "type": "model",
        "format_version": _SPECIFICATION,
        "name": name,
        "description": model_card.summary(info),
        "documentation": _CARD,
        "covers": [_COVER],
        "tags": [*kinds, "unet", "pytorch", f"{len(interface.axes)}d", "napari-affseg"],
        "inputs": [_input(info, interface) | {"test_tensor": described(_TEST_INPUT)}],
        "outputs": [_output(info, interface) | {"test_tensor": described(_TEST_OUTPUT)}],
        "weights": weights,
        "attachments": [described(_MODEL)],
        # Not under `mws`, whose readers take high values for boundaries, and the foreground to come first.
        "config": {
            OWN_CONFIG: {
                "format_version": OWN_CONFIG_VERSION,
                "offsets": offsets,
                "polarity": "inside",
                "model": _MODEL,
            }
        },
    }


def _input(info: ModelInfo, interface: Interface) -> dict[str, Any]:
    sizes = [{"size": {"min": n, "step": step}} for n, step in zip(interface.smallest, interface.step, strict=True)]
    low, high = info.settings.data.percentiles
    minimum, maximum = layout.RAW_LIMITS
    scaling = {"axes": list(interface.axes), "min_percentile": low, "max_percentile": high, "eps": 1e-12}
    return {
        "id": INPUT,
        "description": "The image.",
        "axes": _axes(info, interface, [f"channel{n}" for n in range(info.channels)], sizes),
        "data": {"type": "float32"},
        "preprocessing": [
            {"id": "scale_range", "kwargs": scaling},
            {"id": "clip", "kwargs": {"min": float(minimum), "max": float(maximum)}},
        ],
    }


def _output(info: ModelInfo, interface: Interface) -> dict[str, Any]:
    sizes = [
        {"size": {"tensor_id": INPUT, "axis_id": axis}, **({"halo": halo} if halo else {})}
        for axis, halo in zip(interface.axes, interface.halo, strict=True)
    ]
    affinities = "An affinity for each offset, high within objects; then the foreground, and any other outputs."
    return {
        "id": OUTPUT,
        "description": affinities if info.can_segment else "A density, with a peak on each object.",
        "axes": _axes(info, interface, list(interface.channel_names), sizes),
        "data": {"type": "float32", "range": [0.0, 1.0]},
    }


def _axes(info: ModelInfo, interface: Interface, channels: list[str], sizes: list[Any]) -> list[dict[str, Any]]:
    scales = with_z(info.voxel_size, len(sizes), 1.0)
    space = [
        {"type": "space", "id": axis, **size, **({"unit": info.unit, "scale": scale} if info.unit else {})}
        for axis, size, scale in zip(interface.axes, sizes, scales, strict=True)
    ]
    return [{"type": "batch"}, {"type": "channel", "channel_names": channels}, *space]


def _allowed_name(name: str) -> str:
    allowed = re.sub(r"[^\w+\-() ]", "_", name, flags=re.ASCII).strip()[:64]
    return allowed if len(allowed) >= 5 else f"{allowed} affinities".strip()


def _zipped(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for file, content in files.items():
            archive.writestr(file, content)
    return buffer.getvalue()


def _as_npy(values: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, values)
    return file.getvalue()
