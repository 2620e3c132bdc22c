import json

import numpy as np
import pytest
import torch

from affseg.analysis.classes.extractors import PictureEmbeddings
from affseg.analysis.classes.features import describe_objects
from affseg.errors import InputError
from affseg.network.backbones import Backbone
from affseg.progress import NO_MONITOR
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image, as_labels

transformers = pytest.importorskip("transformers")
CPU = torch.device("cpu")


def tiny(kind, folder):
    if kind == "resnet":
        network = transformers.ResNetModel(
            transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 12], depths=[1, 1])
        )
    else:
        config = transformers.Dinov2Config(hidden_size=12, num_hidden_layers=1, num_attention_heads=2, patch_size=14)
        network = transformers.Dinov2Model(config)
    network.save_pretrained(folder)
    return network.eval()


def restate(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(("kind", "channels", "width"), [("resnet", 2, 24), ("dinov2", 3, 12)])
def test_objects_that_look_the_same_get_the_same_features(kind, channels, width, tmp_path):
    saved = tiny(kind, tmp_path)
    network = Backbone(str(tmp_path), CPU)
    assert all(torch.equal(weights, saved.state_dict()[name]) for name, weights in network.network.state_dict().items())
    raw, labels = np.zeros((channels, 3, 40, 90), np.float32), np.zeros((3, 40, 90), np.uint8)
    textures = np.random.default_rng(0).random((2, channels, 1, 12, 12))
    for label, left in enumerate((0, 30, 60), 1):
        raw[:, 1:2, 14:26, left : left + 12], labels[1, 14:26, left : left + 12] = textures[label // 3], label
    extractor = PictureEmbeddings(network)
    image = extractor.prepare(as_image(raw, ImageSpec(axes="czyx")))
    values = describe_objects(extractor, image, as_labels(labels, ImageSpec(axes="zyx")), NO_MONITOR).values
    first, second, third = values[:, 2 + 2 * channels :]
    assert len(first) == width
    np.testing.assert_allclose(first, second, atol=1e-5)
    assert not np.allclose(first, third, atol=1e-5)


def test_code_in_the_folder_is_not_run_and_pickles_are_not_read(tmp_path):
    weights = tiny("resnet", tmp_path).state_dict()
    (tmp_path / "own.py").write_text("raise SystemExit('ran')")
    restate(tmp_path, auto_map={"AutoModel": "own.Model", "AutoConfig": "own.Config"})
    assert type(Backbone(str(tmp_path), CPU).network) is transformers.ResNetModel
    (tmp_path / "model.safetensors").unlink()
    torch.save(weights, tmp_path / "pytorch_model.bin")
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "pytorch_model.bin")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match=r"model\.safetensors"):
        Backbone(str(tmp_path), CPU)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "bert"}, "not a ResNet or a DINOv2"),
        ({"depths": [10**9, 1]}, "too many layers"),
        ({"depths": [10**9, -(10**9)]}, "too many layers"),
        ({"hidden_sizes": [10**5, 10**5]}, "too large"),
        ({"depths": [2, 1]}, "weights are missing"),
    ],
)
def test_other_networks_are_refused(changes, reason, tmp_path):
    tiny("resnet", tmp_path)
    restate(tmp_path, **changes)
    with pytest.raises(InputError, match=reason):
        Backbone(str(tmp_path), CPU)
