"""What a bioimage.io description, of version 0.3 to 0.5, says about running its network.

Only that is read, and leniently: real packages fail the specification's own checks on fields that do not matter here.
"""

import contextlib
import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from affseg.errors import InputError
from affseg.network.exchange.package import Package
from affseg.network.exchange.processing import ProcessingStep, read_steps
from affseg.network.exchange.tiling import AxisTiling
from affseg.store.formats.read_errors import reading
from affseg.store.limits import MAX_CHANNELS

_FOREGROUND = re.compile(r"foreground|fg|fg_?bg|mask", re.IGNORECASE)
_MAX_TEST_BYTES = 2**29


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. `axes` has a letter for each axis: `b` for the batch, `c`, and `z`, `y`, `x`."""

    name: str
    axes: str
    channels: int
    steps: tuple[ProcessingStep, ...]
    test_file: str | None
    key_name = "Tensor"

    @property
    def space(self) -> str:
        return "zyx" if "z" in self.axes else "yx"

    def from_standard(self, values: np.ndarray) -> np.ndarray:
        """From (channels, *space) to its own axes."""
        present = [axis for axis in "bczyx" if axis in self.axes]
        order = [present.index(axis) for axis in self.axes]
        return np.ascontiguousarray(values[None].squeeze(self._missing_axes).transpose(order))

    def to_standard(self, values: np.ndarray) -> np.ndarray:
        """From its own axes to (channels, *space), for the first of the batch."""
        indices = [self.axes.index(axis) for axis in "bczyx" if axis in self.axes]
        return np.expand_dims(values.transpose(indices), self._missing_axes)[0]

    @property
    def _missing_axes(self) -> tuple[int, ...]:
        """The positions, in (batch, channels, *space), of the axes that it does not have."""
        return tuple(index for index, axis in enumerate("bc") if axis not in self.axes)


@dataclass(frozen=True)
class PackageDescription:
    input: TensorSpec
    #: The affinities, and the foreground if that is a tensor of its own; by their index among the network's results.
    outputs: Mapping[int, TensorSpec]
    #: For the axes (z,) y, x.
    sides: tuple[AxisTiling, ...]
    key_name = "Description"

    @property
    def output_channels(self) -> int:
        return sum(tensor.channels for tensor in self.outputs.values())


def read_description(package: Package) -> PackageDescription:
    try:
        return _description(package.fields)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"The model {package.path} cannot be used: {reason}. Choose an affinity model.") from error


def read_test_output(package: Package, description: PackageDescription) -> np.ndarray | None:
    """The package's test output, as (channels, *space); None if it is missing or unusable."""
    # It is only a help, so a package whose test tensors were left behind is still of use.
    with contextlib.suppress(InputError), reading("A test tensor"):
        parts = [
            tensor.to_standard(_from_npy(package.read(file, max_bytes=_MAX_TEST_BYTES)))
            for tensor in description.outputs.values()
            if (file := tensor.test_file)
        ]
        values = np.concatenate(parts)
        if len(values) == description.output_channels and values.size:
            return values
    return None


def _from_npy(content: bytes) -> np.ndarray:
    """Parse a .npy file. `np.load` would first take the memory for whatever shape the file declares."""
    file, npy = io.BytesIO(content), np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.kind not in "buif":
        raise ValueError("it holds no numbers")
    return np.frombuffer(content, dtype, offset=file.tell()).reshape(shape, order="F" if is_fortran else "C")


def _description(fields: Mapping[str, Any]) -> PackageDescription:
    version = re.match(r"0\.(\d+)", str(fields["format_version"]))
    if not version or int(version[1]) not in (3, 4, 5):
        raise ValueError("its format version is not one of 0.3, 0.4 and 0.5")
    inputs, outputs = fields["inputs"], fields["outputs"]
    if any(not other.get("optional") for other in inputs[1:]):
        raise ValueError(f"it takes {len(inputs)} inputs, and not one image")
    names = [str(output.get("id") or output.get("name") or "output") for output in outputs]
    main = next((index for index, name in enumerate(names) if name.lower().startswith("aff")), 0)
    foregrounds = [index for index, name in enumerate(names) if index != main and _FOREGROUND.fullmatch(name)]
    used = [main, *foregrounds[:1]]
    raw, results = inputs[0], [outputs[index] for index in used]
    if int(version[1]) < 5:
        tests = dict(enumerate(fields.get("test_outputs") or ()))
        results = [_as_version_05(outputs[index], raw, tests.get(index)) for index in used]
        raw = _as_version_05(raw, raw, None)
    raw_spec = _tensor(raw, "preprocessing")
    output_specs = [_tensor(result, "postprocessing") for result in results]
    if any(tensor.space != raw_spec.space for tensor in output_specs):
        raise ValueError("its output has other axes than its input")
    sides = _sides(_axes(raw), _axes(results[0]))
    return PackageDescription(raw_spec, dict(zip(used, output_specs, strict=True)), sides)


def _as_version_05(tensor: Mapping[str, Any], raw: Mapping[str, Any], test_file: str | None) -> dict[str, Any]:
    """Convert a tensor description from before version 0.5, which lists each number for all axes at once."""
    shape, axes = tensor["shape"], []
    smallest = raw["shape"]["min"] if isinstance(raw["shape"], dict) else raw["shape"]
    for index, letter in enumerate(tensor["axes"]):
        axis = {"id": letter, "type": {"b": "batch", "c": "channel"}.get(letter, "space")}
        if not isinstance(shape, dict):
            axis["size"] = shape[index]
        elif "min" in shape:
            axis["size"] = {"min": shape["min"][index], "step": shape["step"][index]}
        else:
            scale, offset = float(shape["scale"][index] or 0), 2 * float(shape["offset"][index])
            if letter == "c":
                axis["size"] = round(dict(zip(raw["axes"], smallest, strict=True)).get("c", 1) * scale + offset)
            else:
                axis |= {"size": {"axis_id": letter, "offset": offset}, "scale": 1 / (scale or 1)}
        axes.append(axis | {"halo": tensor["halo"][index] if tensor.get("halo") else 0})
    return {**tensor, "id": tensor.get("name"), "axes": axes, "test_tensor": {"source": test_file}}


def _axes(tensor: Mapping[str, Any]) -> dict[str, Any]:
    letters = [{"batch": "b", "channel": "c"}.get(axis["type"], axis.get("id", "x")) for axis in tensor["axes"]]
    if not {"y", "x"} <= set(letters) <= set("bczyx") or len(set(letters)) < len(letters):
        raise ValueError(f"it has the axes {', '.join(letters)}, which are not those of a 2D or 3D image")
    return dict(zip(letters, tensor["axes"], strict=True))


def _tensor(tensor: Mapping[str, Any], processing: str) -> TensorSpec:
    axes = _axes(tensor)
    channel = axes.get("c", {"size": 1})
    channels = len(channel["channel_names"]) if "channel_names" in channel else _size(channel)[0]
    if not 1 <= channels <= MAX_CHANNELS:
        raise ValueError(f"it has {channels} channels")
    steps = read_steps(tensor.get(processing) or (), channels, may_measure=processing == "preprocessing")
    test_file = (tensor.get("test_tensor") or {}).get("source")
    return TensorSpec(str(tensor.get("id") or "output"), "".join(axes), channels, steps, test_file and str(test_file))


def _size(axis: Mapping[str, Any]) -> tuple[int, int]:
    """The least size, and the step between sizes, which is 0 if there is only one."""
    size = axis["size"]
    return (int(size["min"]), int(size["step"])) if isinstance(size, dict) else (int(size), 0)


def _sides(input_axes: Mapping[str, Any], output_axes: Mapping[str, Any]) -> tuple[AxisTiling, ...]:
    space = [letter for letter in "zyx" if letter in input_axes]
    sizes = {letter: input_axes[letter]["size"] for letter in space}
    tied = {letter: size for letter, size in sizes.items() if isinstance(size, dict) and "axis_id" in size}
    sides = []
    for letter in space:
        leader = tied[letter]["axis_id"] if letter in tied else letter
        side = AxisTiling(*_size(input_axes[leader]), halo=int(output_axes[letter].get("halo") or 0))
        size = output_axes[letter]["size"]
        if any(tie["axis_id"] == leader for tie in tied.values()):
            # Sides that must be as long as each other are held at one size.
            side = side.fixed_at(side.valid_size(256) + int(tied.get(letter, {}).get("offset", 0)))
        if not isinstance(size, dict):
            side = side.fixed_at(side.least)
            size = {"offset": int(size) - side.least}
        lost = -float(size.get("offset", 0))
        is_rescaled = float(output_axes[letter].get("scale", 1)) != float(input_axes[letter].get("scale", 1))
        if is_rescaled or lost < 0 or lost % 2:
            raise ValueError("its output does not have the voxels of its input")
        sides.append(replace(side, shrink=int(lost) // 2))
    return tuple(sides)
