"""The Segment Anything Model, SAM 2 (Ravi et al. 2024), from a folder in the format of the transformers library."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from affseg.errors import InputError
from affseg.network.device_lock import exclusive
from affseg.ops.prompts import PlanePrompt
from affseg.store.formats.read_errors import reason
from affseg.store.sam_files import SAM_NOT_INSTALLED, SAM_WEIGHTS, check_sam_folder, unusable_sam

#: The side of the pictures, in pixels. SAM learned on 1024, which takes five times as long for a small gain.
SIDE = 512
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
#: What is read of a configuration: the sizes in which the published models differ, and nothing that names code.
_BACKBONE_KEYS = (
    "hidden_size",
    "blocks_per_stage",
    "embed_dim_per_stage",
    "num_attention_heads_per_stage",
    "global_attention_blocks",
    "window_size_per_stage",
    "window_positional_embedding_background_size",
)
_VISION_KEYS = ("backbone_channel_list", "fpn_hidden_size")
_DECODER_KEYS = ("hidden_size", "mlp_dim", "num_attention_heads", "iou_head_hidden_dim")
#: The largest published model has 48 blocks, and windows of 16.
_MAX_BLOCKS, _MAX_WINDOW = 256, 64


@dataclass(frozen=True)
class Embedding:
    """SAM's features of one picture, on its device."""

    levels: list[Tensor]


class Sam:
    """A frozen SAM. Only safetensors are read, into transformers' own classes, so loading runs no foreign code."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.device = device
        network = _load(folder).eval().requires_grad_(False)
        with exclusive(device):
            self.network = network.to(device)

    @torch.inference_mode()
    def embed(self, picture: np.ndarray) -> Embedding:
        """The embedding of float32 (3, SIDE, SIDE) in 0-1."""
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (_IMAGENET_MEAN, _IMAGENET_STD))
        pixels = (torch.from_numpy(picture) - mean) / std
        with exclusive(self.device):
            return Embedding(self.network.get_image_embeddings(pixels[None].to(self.device)))

    @torch.inference_mode()
    def masks(self, embedding: Embedding, prompt: PlanePrompt) -> tuple[np.ndarray, np.ndarray]:
        """Three masks for a prompt, as logits (3, SIDE / 4, SIDE / 4), and the IoU that SAM expects of each, (3,)."""
        # SAM takes (x, y), with the centres of pixels at whole numbers.
        inputs = {}
        if len(clicks := np.concatenate([prompt.inside, prompt.outside])):
            inputs["input_points"] = torch.tensor(clicks[:, ::-1] - 0.5, dtype=torch.float32)
            inputs["input_labels"] = (torch.arange(len(clicks)) < len(prompt.inside)).int()
        if prompt.box is not None:
            inputs["input_boxes"] = torch.tensor(prompt.box[:, ::-1] - 0.5, dtype=torch.float32).flatten()
        with exclusive(self.device):
            batch = {name: values[None, None].to(self.device) for name, values in inputs.items()}
            output = self.network(image_embeddings=embedding.levels, multimask_output=True, **batch)
            return output.pred_masks[0, 0].cpu().numpy(), output.iou_scores[0, 0].cpu().numpy()


def _load(folder: Path) -> Any:
    stated = check_sam_folder(folder)
    try:
        import transformers
    except ImportError as error:
        raise InputError(SAM_NOT_INSTALLED) from error
    # It would print a progress bar, and a report that the weights for videos go unused.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = _config(transformers, stated)
        weights = safetensors.torch.load_file(folder / SAM_WEIGHTS)
        with torch.device("meta"):
            if transformers.Sam2Model(config).num_parameters() > sum(map(torch.numel, weights.values())):
                raise ValueError("some of its weights are missing")
        options = {"state_dict": weights, "dtype": torch.float32, "output_loading_info": True}
        network, report = transformers.Sam2Model.from_pretrained(None, config=config, **options)
        if report["missing_keys"]:
            raise ValueError("some of its weights are missing")
    except Exception as error:  # safetensors, torch and transformers share no type of error.
        raise unusable_sam(folder, reason(error)) from error
    return network


def _config(transformers: Any, stated: dict[str, Any]) -> Any:
    """The configuration of the network that a `config.json` describes, for pictures of `SIDE`."""

    def picked(part: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
        return {key: part[key] for key in keys if key in part}

    backbone = transformers.Sam2HieraDetConfig(**picked(stated["vision_config"]["backbone_config"], _BACKBONE_KEYS))
    if sum(map(abs, backbone.blocks_per_stage)) > _MAX_BLOCKS or max(backbone.window_size_per_stage) > _MAX_WINDOW:
        raise ValueError("it is too large")
    vision = transformers.Sam2VisionConfig(
        backbone_config=backbone,
        backbone_feature_sizes=[[SIDE // stride] * 2 for stride in (4, 8, 16)],
        **picked(stated["vision_config"], _VISION_KEYS),
    )
    decoder = transformers.Sam2MaskDecoderConfig(**picked(stated["mask_decoder_config"], _DECODER_KEYS))
    prompts = transformers.Sam2PromptEncoderConfig(hidden_size=decoder.hidden_size, image_size=SIDE)
    return transformers.Sam2Config(vision_config=vision, prompt_encoder_config=prompts, mask_decoder_config=decoder)
