"""Running an ONNX graph that is not trusted: limits on its operations and on its memory."""

import functools
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from affseg.network.exchange.package import library

#: For all graphs without trust together. A few bytes of one can ask for a tensor of any size.
_MAX_WORKING_BYTES = 2**33
_LOOPS = ("Loop", "Scan", "SequenceMap")
#: The narrowest numbers have two bits.
_MAX_PER_BYTE = 4


class UnsafeGraph(ValueError):
    """The graph can do more than a fixed number of steps of standard arithmetic."""


def open_session(content: bytes, external_data: Mapping[str, bytes], threads: int, *, trust: bool) -> Any:
    """A session on the CPU. `external_data` holds, by name, the files of weights that the graph may refer to."""
    _check_graph(content, external_data, trust=trust)
    runtime = onnx_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Or it would go by the first bytes, and might read what was checked in another format.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    for name, data in external_data.items():
        options.add_external_initializers_from_files_in_memory([name], [np.frombuffer(data, np.uint8)], [len(data)])
    if not trust:
        _bound_shared_memory()
        options.add_session_config_entry("session.use_env_allocators", "1")
    # Folding runs parts of the graph while it is loaded, and outside that bound.
    skipped = [] if trust else ["ConstantFolding"]
    return runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"], disabled_optimizers=skipped)


def onnx_runtime() -> Any:
    # From its first moment, it reports on its use to its makers unless it is told not to.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = library("onnxruntime")
    runtime.disable_telemetry_events()
    return runtime


@functools.cache
def _bound_shared_memory() -> None:
    runtime = onnx_runtime()
    memory_info = runtime.OrtMemoryInfo(
        "Cpu", runtime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, runtime.OrtMemType.DEFAULT
    )
    runtime.create_and_register_allocator(memory_info, runtime.OrtArenaCfg({"max_mem": _MAX_WORKING_BYTES}))


def _check_graph(content: bytes, external_data: Mapping[str, bytes], *, trust: bool) -> None:
    onnx = library("onnx")
    model = onnx.load_model_from_string(content)
    parts = list(_parts_of(model))
    tensors = [part for part in parts if isinstance(part, onnx.TensorProto)]
    # Whatever is not one of the graph's own weights in a file that we hand over is looked for on the disk.
    allowed = [[name] for name in external_data]
    supplied = [tensor for tensor in model.graph.initializer if _files_of(tensor) in allowed]
    if sum(bool(_files_of(tensor)) for tensor in tensors) > len(supplied):
        raise ValueError("they refer to a file that is not part of the package")
    size = len(content) + sum(map(len, external_data.values()))
    if sum(abs(math.prod(tensor.dims)) for tensor in tensors) > _MAX_PER_BYTE * size:
        raise ValueError("they declare more numbers than they hold")
    for part in () if trust else parts:
        if isinstance(part, onnx.NodeProto) and (part.op_type in _LOOPS or part.domain not in ("", "ai.onnx")):
            raise UnsafeGraph(f"they have the operation {part.op_type[:40]}")
        if isinstance(part, onnx.FunctionProto | onnx.SparseTensorProto):
            raise UnsafeGraph("they have functions or sparse tensors, which can unfold to any size")


def _files_of(tensor: Any) -> list[str]:
    return [entry.value for entry in tensor.external_data if entry.key == "location"]


def _parts_of(message: Any) -> Iterator[Any]:
    """A protobuf message, and all those within it."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _parts_of(part)
