"""A model's network for export: its input and output, and its TorchScript and ONNX forms."""

import io
import re
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from affseg.geometry import Shape, round_up, with_z
from affseg.network.exchange.package import library
from affseg.network.model import Model, ModelInfo
from affseg.network.outputs import OutputSpec
from affseg.network.unet import UNet, with_plain_convolutions
from affseg.settings import layout

ONNX_OPSET = 17
INPUT, OUTPUT = "raw", "prediction"


@dataclass(frozen=True)
class Interface:
    """The exported tensors, along the spatial `axes`. A plane-by-plane network takes a volume, scaled as one."""

    axes: str
    step: Shape
    halo: Shape
    offsets: tuple[Shape, ...]
    #: The output's channels, as identifiers.
    channel_names: tuple[str, ...]
    descriptions: tuple[str, ...]

    @classmethod
    def of(cls, info: ModelInfo) -> "Interface":
        settings = info.settings
        ndim = settings.ndim + settings.data.by_plane
        axes = "zyx"[-ndim:]
        step = with_z(layout.stride(settings.network), ndim, 1)
        # Tiles fit together only if each starts on a multiple of the step.
        halo = tuple(map(round_up, with_z(layout.halo(settings.network), ndim, 0), step))
        offsets = tuple(with_z(offset, ndim, 0) for offset in settings.offsets)
        names, descriptions = [], []
        for output in exported_outputs(info):
            if output.offsets:
                for offset in offsets:
                    names.append("affinity" + "".join(f"_{a}{n}" for a, n in zip(axes, offset, strict=True) if n))
                    descriptions.append(f"{output.description} at offset {offset}")
            else:
                # Numbered, since two classes' names may differ only in letters that an identifier cannot hold.
                names += [name.replace(": ", f"{n}_", 1) for n, name in enumerate(output.channel_names, 1)]
                descriptions += [output.description] * len(output.channel_names)
        identifiers = (re.sub(r"\W", "_", name.replace("-", "m"), flags=re.ASCII) for name in names)
        return cls(axes, step, halo, offsets, tuple(identifiers), tuple(descriptions))

    @property
    def smallest(self) -> Shape:
        """The smallest input of which something is left once the halo is cut off."""
        return tuple(2 * halo + step for halo, step in zip(self.halo, self.step, strict=True))


def exported_outputs(info: ModelInfo) -> OutputSpec:
    return OutputSpec(output for output in info.outputs.trained() if not output.head.is_pooled)


class Probabilities(nn.Module):
    """Maps normalised (batch, channels, *space) to the channels of all `exported_outputs`, in 0-1."""

    def __init__(self, network: UNet, info: ModelInfo) -> None:
        super().__init__()
        self.network, self._info = network, info

    def forward(self, raw: Tensor) -> Tensor:
        if not self._info.settings.data.by_plane:
            return self._predict(raw)
        batch, channels, planes, rows, columns = raw.shape
        predicted = self._predict(raw.transpose(1, 2).reshape(batch * planes, channels, rows, columns))
        return predicted.reshape(batch, planes, -1, rows, columns).transpose(1, 2)

    def _predict(self, raw: Tensor) -> Tensor:
        logits = self.network(raw, exported_outputs(self._info).names)
        return torch.cat(list(logits.activate_().heads.values()), 1)


def to_torchscript(model: Model) -> bytes | None:
    """TorchScript for any batch and any multiple of the interface's step. None since torch 2.16 dropped it."""
    if not hasattr(torch.jit, "save"):
        return None
    network, example = _traceable(model)
    file = io.BytesIO()
    # torch discourages tracing, but bioimage.io knows no successor of TorchScript.
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(network, example, check_trace=False), file)
    return file.getvalue()


def to_onnx(model: Model) -> bytes:
    """An ONNX graph for any batch and any multiple of the interface's step."""
    library("onnx")
    network, example = _traceable(model)
    free = {0: "batch", **dict(enumerate(Interface.of(model.info).axes, 2))}
    file = io.BytesIO()
    # torch discourages this exporter, but its other one needs two more libraries.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            (example,),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=ONNX_OPSET,
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_axes={INPUT: free, OUTPUT: free},
        )
    return file.getvalue()


def _traceable(model: Model) -> tuple[nn.Module, Tensor]:
    """The network, and an input to trace it with."""
    network = Probabilities(with_plain_convolutions(model.network), model.info).eval()
    sides = (2 * step for step in Interface.of(model.info).step)
    return network, torch.zeros(1, model.info.channels, *sides)
