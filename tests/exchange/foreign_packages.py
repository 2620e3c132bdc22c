"""bioimage.io packages and affinities as other programs make them."""

import io
import warnings
import zipfile

import numpy as np
import torch
import yaml

OFFSETS = [[-1, 0], [0, -1], [-4, 0], [0, -4]]

#: In torch_em's convention. It reads images in which each object has a grey level of its own, and the background 0.
ARCHITECTURE = """
import torch

class Edges(torch.nn.Module):
    def __init__(self, offsets):
        super().__init__()
        self.offsets, self.sharpness = offsets, torch.nn.Parameter(torch.zeros(()))

    def forward(self, raw):
        padded, (rows, columns) = torch.nn.functional.pad(raw, (4, 0, 4, 0)), raw.shape[2:]
        others = [padded[:, :, 4 + y : 4 + y + rows, 4 + x : 4 + x + columns] for y, x in self.offsets]
        return torch.tanh(self.sharpness * torch.cat([raw, *(raw - other for other in others)], 1).abs())
"""


def affinities_of(labels, offsets):
    """As gunpowder defines them, voxel by voxel: uint8 of 0 and 1."""
    result = np.zeros((len(offsets), *labels.shape), np.uint8)
    for channel, offset in zip(result, offsets, strict=True):
        here = tuple(slice(max(-o, 0), n - max(o, 0)) for o, n in zip(offset, labels.shape, strict=True))
        there = tuple(slice(max(o, 0), n - max(-o, 0)) for o, n in zip(offset, labels.shape, strict=True))
        channel[here] = (labels[here] == labels[there]) & (labels[here] > 0)
    return result


def tiles(shape=(64, 80), gap=0):
    """Labels of rectangles, which touch unless there is a `gap`."""
    y, x = np.indices(shape[-2:])
    plane = (y // 32 * 10 + x // 20 + 1) * (y % 32 >= gap) * (x % 20 >= gap // 3)
    return np.broadcast_to(plane, shape).astype(np.uint8)


def same_objects(first, second):
    pairs = np.unique(np.stack([first.ravel(), second.ravel()]).astype(np.int64), axis=1)
    return len(set(pairs[0])) == len(set(pairs[1])) == pairs.shape[1] and np.array_equal(first == 0, second == 0)


def edges_network():
    exec(ARCHITECTURE, scope := {})
    network = scope["Edges"](OFFSETS).requires_grad_(False)
    network.sharpness.fill_(500)
    return network


def saved(network, kind, example, *, free=(2, 3)):
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if kind == "torchscript":
            # The public names are gone since torch 2.16.
            torch.jit._serialization.save(torch.jit._trace.trace(network, example, check_trace=False), file)
        elif kind == "onnx":
            sizes = {"raw": {axis: f"axis{axis}" for axis in free}}
            torch.onnx.export(network, (example,), file, dynamo=False, input_names=["raw"], dynamic_axes=sizes)
        else:
            torch.save(network.state_dict(), file)
    return file.getvalue()


def as_npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, yaml.safe_dump(content) if isinstance(content, dict) else content)
    return path


def torch_em_files(*kinds, **changes):
    """The files of a package of format 0.4, as torch_em exports them."""
    network, example = edges_network(), torch.from_numpy(tiles(gap=18)[None, None] / np.float32(14))
    weights = {kind: {"source": f"{kind}.bin"} for kind in kinds}
    if "pytorch_state_dict" in kinds:
        weights["pytorch_state_dict"] |= {"architecture": "edges.py:Edges", "kwargs": {"offsets": OFFSETS}}
    scaling = {"name": "scale_range", "kwargs": {"mode": "per_sample", "axes": "cyx"}}
    shape = {"reference_tensor": "input0", "scale": [1, 5, 1, 1], "offset": [0, 0, 0, 0]}
    description = {
        "format_version": "0.4.9",
        "type": "model",
        "config": {"mws": {"offsets": OFFSETS}},
        "inputs": [
            {
                "name": "input0",
                "axes": "bcyx",
                "shape": {"min": [1, 1, 32, 32], "step": [0, 0, 16, 16]},
                "preprocessing": [scaling],
            }
        ],
        "outputs": [{"name": "output0", "axes": "bcyx", "shape": shape, "halo": [0, 0, 8, 8]}],
        "test_outputs": ["test_output.npy"],
        "weights": weights,
    }
    return {
        "rdf.yaml": description | changes,
        "edges.py": ARCHITECTURE,
        "test_output.npy": as_npy(network(example).numpy()),
        **{f"{kind}.bin": saved(network, kind, example) for kind in kinds},
    }
