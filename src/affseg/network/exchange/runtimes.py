"""Running the weights of a bioimage.io package.

Only ONNX that is plain arithmetic is run without the user's trust. TorchScript and an architecture are programs.
"""

import hashlib
import importlib
import io
import sys
import threading
import types
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch

from affseg.errors import InputError
from affseg.network.exchange.onnx_graphs import UnsafeGraph, open_session
from affseg.network.exchange.package import NeedsTrust, Package, file_name

#: In the order in which they are tried. Those that run in torch come first, since they can use a graphics card.
_FORMATS = ("torchscript", "pytorch_script", "pytorch_state_dict", "onnx")


@dataclass(frozen=True)
class Runtime:
    """A loaded network, from an array to its results, which several threads may run."""

    run: Callable[[np.ndarray], list[np.ndarray]]
    #: A hash of the weights.
    digest: str
    #: For each axis of the input, the only size that it takes, whatever the description says; or None.
    fixed_sizes: tuple[int | None, ...] = ()


def load_runtime(package: Package, device: torch.device, *, trust: bool) -> Runtime:
    """The first of the package's weights that may be run, and can be."""
    weights = package.fields["weights"] if isinstance(package.fields["weights"], dict) else {}
    offered = [name for name in _FORMATS if isinstance(weights.get(name), dict)]
    if not offered:
        kinds = ", ".join(map(str, weights)) or "none"
        raise InputError(
            f"The weights of {package.path} ({kinds}) are neither ONNX nor for torch. Choose another model."
        )
    problems = []
    trust_may_help = offered != ["onnx"]
    for name in (name for name in offered if trust or name == "onnx"):
        try:
            return _load(package, name, weights[name], device, trust=trust)
        except InputError as error:
            problems.append(str(error))
        except UnsafeGraph as error:
            trust_may_help = True
            problems.append(f"Its ONNX weights are more than plain arithmetic: {error}.")
        except Exception as error:
            # Foreign code and the runtimes share no type of error.
            problems.append(
                f"The {name} weights of {package.path} cannot be loaded ({reason_of(error)}). Get it again."
            )
    if not trust and trust_may_help:
        raise NeedsTrust(
            f"{package.path} holds code, which could do anything on this computer that you can. If you trust where it "
            f"came from, allow it to run (--trust). {' '.join(problems)}".strip()
        )
    raise InputError(problems[0])


def reason_of(error: Exception) -> str:
    # TorchScript puts a traceback first.
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:300]


def _load(package: Package, name: str, entry: Mapping[str, Any], device: torch.device, *, trust: bool) -> Runtime:
    content = package.read(entry["source"], entry.get("sha256"))
    if name == "onnx":
        return _onnx(package, entry, content, trust=trust)
    with warnings.catch_warnings(action="ignore"):
        if name == "pytorch_state_dict":
            network = _architecture(package, entry)
            network.load_state_dict(_state(content, entry["source"]))
        else:
            network = _torchscript(package, content)
    network = network.to(device).eval()
    # Nothing is known of its state or of the memory that it takes, so it runs on one tile at a time.
    lock = threading.Lock()

    @torch.inference_mode()
    def run(values: np.ndarray) -> list[np.ndarray]:
        with lock:
            results = network(torch.tensor(values, device=device))
            parts = results if isinstance(results, list | tuple) else [results]
            return [part.float().cpu().numpy() for part in parts]

    return Runtime(run, hashlib.sha256(content).hexdigest())


def _onnx(package: Package, entry: Mapping[str, Any], content: bytes, *, trust: bool) -> Runtime:
    digest = hashlib.sha256(content)
    external_data = {}
    if external := entry.get("external_data"):
        external_data[file_name(external["source"])] = data = package.read(external["source"], external.get("sha256"))
        digest.update(data)
    session = open_session(content, external_data, torch.get_num_threads(), trust=trust)
    graph_input = session.get_inputs()[0]
    sizes = tuple(size if isinstance(size, int) else None for size in graph_input.shape)
    return Runtime(lambda values: session.run(None, {graph_input.name: values}), digest.hexdigest(), sizes)


def _torchscript(package: Package, content: bytes) -> Any:
    try:
        # Since torch 2.16, this is the only name of what was `torch.jit.load`.
        from torch.jit._serialization import load
    except ImportError:
        raise InputError(
            f"The weights of {package.path} are TorchScript, which torch {torch.__version__} cannot run. "
            'Choose a model with ONNX weights, or run: pip install "torch<2.16"'
        ) from None
    return load(io.BytesIO(content), map_location="cpu")


def _state(content: bytes, name: str) -> Any:
    if name.endswith(".safetensors"):
        return safetensors.torch.load(content)
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def _architecture(package: Package, entry: Mapping[str, Any]) -> Any:
    """The network without its weights. Before version 0.5 it is named as `file.py:Class` or as `module.Class`."""
    old = entry if "architecture" in entry else package.fields
    stated = entry.get("architecture") or old["source"]
    if isinstance(stated, str):
        separator, key = (":", "source") if ":" in stated else (".", "import_from")
        location, _, name = stated.rpartition(separator)
        stated = {key: location, "callable": name, "kwargs": old.get("kwargs")}
    if "import_from" in stated:
        module = importlib.import_module(stated["import_from"])
    else:
        code = package.read(stated["source"], stated.get("sha256") or entry.get("architecture_sha256"))
        # Dataclasses, among others, look their module up by its name.
        module = types.ModuleType(f"bioimageio_architecture_{hashlib.sha256(code).hexdigest()[:16]}")
        sys.modules[module.__name__] = module
        exec(compile(code, stated["source"], "exec"), module.__dict__)
    return getattr(module, stated["callable"])(**(stated.get("kwargs") or {}))
