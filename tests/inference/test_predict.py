import numpy as np
import pytest
import torch

from affseg.geometry import Box
from affseg.inference.normalise import NormalisedImage
from affseg.inference.own_model import NetworkPredictor
from affseg.inference.predictor import StoredPredictor, attributes_of
from affseg.network import unet
from affseg.network.model import Model, ModelInfo
from affseg.progress import Monitor
from affseg.settings.choices import apply
from affseg.settings.schema import Settings
from affseg.store.image import Image, ImageSpec, StoredArray
from affseg.store.opening import as_image

VOLUME = {
    "network.stem": (1, 2, 2),
    "network.pooling": [(1, 2, 2), (2, 2, 2)],
    "network.kernels": [(1, 3, 3), (3, 3, 3), (3, 3, 3)],
    "targets.long_offsets": [(0, 0, -3)],
}
ODD = {"network.stem": (3, 1), "network.pooling": [(1, 3), (2, 2)], "network.kernels": [(5, 3), (1, 3), (3, 5)]}


def predictor(data, choices=None, monitor=None, classes=()):
    settings = apply(Settings(), {"network.width": 4} | (choices or {}))
    info = ModelInfo(settings=settings, channels=1, voxel_size=(1.0,) * data.ndim, classes=classes)
    # Large weights, so that the rim of the field of view has an effect that can be seen.
    generator, network = torch.Generator().manual_seed(0), unet.initialised(settings, 1, info.outputs)
    for weight in network.parameters():
        weight.data.normal_(0, 1.2 / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0.1, generator=generator)
    model = Model(info, network.state_dict(), torch.device("cpu"))
    return NetworkPredictor(model, NormalisedImage(as_image(data), (1, 99)), monitor or Monitor())


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


@pytest.mark.parametrize(
    ("shape", "choices", "tile"),
    [
        ((171, 150), {}, (37, 50)),
        ((171, 150), ODD, (37, 50)),
        ((31, 130, 21), VOLUME, (7, 33, 21)),
        ((31, 130, 21), VOLUME | {"network.pooling": [(1, 2, 2)] * 2}, (7, 33, 21)),
        ((6, 130, 21), {"data.by_plane": True}, (2, 33, 21)),
    ],
)
def test_tiled_prediction_equals_untiled(shape, choices, tile):
    one, box = predictor(noise(*shape), choices), Box.of_shape(shape)
    one.tile = shape
    whole = one.predict(box, 0, one.outputs.names).values
    one.tile = tile
    assert whole.std() > 0.02
    np.testing.assert_allclose(one.predict(box, 0, one.outputs.names).values, whole, atol=1e-5)


def test_a_box_is_predicted_as_it_is_within_the_whole():
    one, box = predictor(noise(200, 200)), Box((71, 83), (120, 101))
    whole = one.predict(Box.of_shape((200, 200)), 0).values
    np.testing.assert_allclose(one.predict(box, 0).values, whole[:, *box.slices], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "channels", "layer"),
    [("descriptors", slice(-8, -2), "descriptor_head"), ("classes", slice(-2, None), "side_heads.classes")],
)
def test_an_output_is_asked_for_by_name_and_no_other_head_is_computed(name, channels, layer):
    one, box = predictor(noise(32, 32), classes=("a", "b: c")), Box.of_shape((32, 32))
    everything = one.predict(box, 0, one.outputs.names).values
    computed = []
    for key, module in one.model.network.named_modules():
        if "head" in key:
            module.register_forward_hook(lambda *_, key=key: computed.append(key))
    np.testing.assert_array_equal(one.predict(box, 0, [name])[name], everything[channels])
    assert computed == [layer]

    stored = StoredArray(everything, "a prediction", "cyx", attributes=attributes_of(one.offsets, one.outputs))
    reopened = StoredPredictor(Image(stored, ImageSpec()), one.settings)
    np.testing.assert_array_equal(reopened.predict(box, 0, [name])[name], everything[channels])
    with pytest.raises(KeyError, match="no output 'density'"):
        one.predict(box, 0, ["density"])


def test_nan_in_the_raw_stays_where_it_is():
    data = noise(40, 40)
    data[5:9, 7] = np.nan
    prediction = predictor(data).predict(Box.of_shape(data.shape), 0)
    np.testing.assert_array_equal(prediction.valid, ~np.isnan(data))
    np.testing.assert_array_equal(prediction.foreground > 0, ~np.isnan(data))


def test_running_out_of_memory_retries_with_smaller_tiles_and_says_so():
    events, box = [], Box.of_shape((300, 300))
    one = predictor(noise(300, 300), monitor=Monitor(events.append))
    expected = one.predict(box, 0).values

    def refuse_large(_, inputs):
        if inputs[0].numel() > 70_000:
            raise torch.OutOfMemoryError

    one.model.network.stem.register_forward_pre_hook(refuse_large)
    np.testing.assert_allclose(one.predict(box, 0).values, expected, atol=1e-5)
    assert "ran out of memory" in events[0].text


def test_intensities_are_scaled_per_image_and_not_per_box():
    data = noise(64, 64) * np.linspace(10, 1000, 64, dtype=np.float32)
    low, high = np.percentile(data, (1, 99))
    corner = NormalisedImage(as_image(data), (1, 99)).read(Box.of_shape((8, 8)), 0)[0]
    np.testing.assert_allclose(corner[0], (data[:8, :8] - low) / (high - low), atol=1e-5)
