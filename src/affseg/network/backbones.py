"""A ResNet or a DINOv2 that has learned from photographs, from the Hugging Face hub or a folder."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from affseg.errors import InputError
from affseg.network.device_lock import exclusive
from affseg.store.formats.read_errors import reason
from affseg.store.limits import check_tensor_file

#: The side of the pictures, in pixels: 8 of DINOv2's patches. Objects are seldom larger, and cost grows with the area.
SIDE = 112
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
#: A configuration decides how much memory is taken before any weight is read. DINOv2-giant lies within both.
_MAX_LAYERS, _MAX_WEIGHTS = 256, 1_200_000_000
#: Attention takes memory with the square of the number of patches.
_MIN_PATCH = 8
_MAX_CONFIG_BYTES = 2**22


class Backbone:
    """A frozen network. Only safetensors are read, into transformers' own classes, so loading runs no foreign code."""

    def __init__(self, source: str, device: torch.device) -> None:
        """`source` is a folder, or the name of a repository on the hub."""
        self.source, self.device = source, device
        network = _load(source).eval().requires_grad_(False)
        with exclusive(device):
            self.network = network.to(device)

    @torch.inference_mode()
    def embed(self, pictures: Tensor) -> Tensor:
        """Embeddings, (batch, features) on the CPU, of (batch, 3, SIDE, SIDE) in 0-1."""
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (_IMAGENET_MEAN, _IMAGENET_STD))
        with exclusive(self.device):
            return self.network(((pictures - mean) / std).to(self.device)).pooler_output.flatten(1).cpu()


def _load(source: str) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise InputError(
            "A ResNet or DINOv2 needs an extra package: run 'pip install napari-affseg[pretrained]'. "
            "The project's own network needs none."
        ) from error
    # It would print a progress bar, and a report that a ResNet's classifier of photographs goes unused.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config_file = Path(str(transformers.utils.cached_file(source, "config.json")))
        model_class, config = _read_config(transformers, config_file)
        with torch.device("meta"):
            count = model_class(config).num_parameters()
        if count > _MAX_WEIGHTS:
            raise ValueError("it is too large")
        # Left to find its weights, transformers would also follow an index or an adapter to files of any kind.
        file = Path(str(transformers.utils.cached_file(source, "model.safetensors")))
        check_tensor_file(file, "")
        weights = safetensors.torch.load_file(file)
        if count > sum(map(torch.numel, weights.values())):
            raise ValueError("some of its weights are missing")
        options = {"state_dict": weights, "dtype": torch.float32, "output_loading_info": True}
        network, report = model_class.from_pretrained(None, config=config, **options)
        if missing := [key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")]:
            raise ValueError(f"{len(missing)} of its weights are missing")
    except Exception as error:  # The hub's client, json, safetensors and transformers share no type of error.
        raise InputError(
            f"The network '{source}' cannot be used ({reason(error).rstrip('.')}). Choose a folder with config.json "
            "and model.safetensors, or with a connection to the internet, a name such as facebook/dinov2-small."
        ) from error
    return network


def _read_config(transformers: Any, file: Path) -> tuple[Any, Any]:
    """The class of the network that a `config.json` describes, and its configuration."""
    with file.open("rb") as content:
        stated = json.loads(content.read(_MAX_CONFIG_BYTES))
    name = {"resnet": "ResNetModel", "dinov2": "Dinov2Model"}.get(stated.get("model_type"))
    if not name:
        raise ValueError("it is not a ResNet or a DINOv2 in the format of the transformers library")
    if sum(max(n, 1) for n in (stated.get("num_hidden_layers", 0), *stated.get("depths", ()))) > _MAX_LAYERS:
        raise ValueError("it has too many layers")
    if stated.get("num_channels", 3) != 3 or stated.get("patch_size", SIDE) < _MIN_PATCH:
        raise ValueError("it is not made for colour pictures, or cuts them too finely")
    model_class = getattr(transformers, name)
    # Anything else in the file, such as an attention kernel to fetch from the hub, is not to be acted on.
    known = model_class.config_class().to_diff_dict().keys()
    return model_class, model_class.config_class(**{key: value for key, value in stated.items() if key in known})
