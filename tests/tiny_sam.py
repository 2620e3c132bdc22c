"""A SAM 2 of a few thousand random weights, saved as the published ones are."""

import pytest
import torch


def save_tiny_sam(folder):
    transformers = pytest.importorskip("transformers")
    backbone = transformers.Sam2HieraDetConfig(
        hidden_size=4,
        embed_dim_per_stage=[4, 8, 16, 32],
        blocks_per_stage=[1, 1, 1, 1],
        num_attention_heads_per_stage=[1, 1, 1, 1],
        global_attention_blocks=[],
    )
    config = transformers.Sam2Config(
        vision_config=transformers.Sam2VisionConfig(
            backbone_config=backbone, backbone_channel_list=[32, 16, 8, 4], fpn_hidden_size=32
        ),
        prompt_encoder_config=transformers.Sam2PromptEncoderConfig(hidden_size=32),
        mask_decoder_config=transformers.Sam2MaskDecoderConfig(
            hidden_size=32, mlp_dim=16, num_attention_heads=2, iou_head_hidden_dim=8
        ),
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.Sam2Model(config).save_pretrained(folder)
    return folder
