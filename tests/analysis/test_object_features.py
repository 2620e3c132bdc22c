import numpy as np
import pytest
import torch
from skimage import measure

from affseg.analysis.classes.extractors import EncoderMeans
from affseg.analysis.classes.features import describe_objects
from affseg.analysis.classes.last_layer import Population, fit_last_layer
from affseg.network import unet
from affseg.network.model import Model, ModelInfo
from affseg.progress import NO_MONITOR
from affseg.settings.choices import apply
from affseg.settings.schema import Settings
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image, as_labels

from helpers import cells, nuclei

PLAIN = 4
VOLUMETRIC = {"network.stem": (1, 2, 2), "network.pooling": ((2, 2, 2),) * 2, "network.kernels": ((3, 3, 3),) * 3}


@pytest.mark.parametrize(
    ("specimen", "choices"),
    [
        (cells(shape=(96, 96)), {}),
        (nuclei(), {"data.by_plane": True}),
        (nuclei(), VOLUMETRIC | {"targets.long_offsets": ()}),
    ],
    ids=["2D", "plane by plane", "3D"],
)
def test_features_made_in_tiles_are_the_means_of_the_whole_maps(specimen, choices, monkeypatch):
    settings = apply(Settings(), choices | {"network.width": 4})
    info = ModelInfo(settings=settings, channels=1, voxel_size=(1,) * specimen.raw.ndim)
    extractor = EncoderMeans(Model(info, unet.initialised(settings, 1).state_dict(), torch.device("cpu")))
    source = ImageSpec(axes="zyx"[-specimen.raw.ndim :])
    raw = extractor.prepare(as_image(specimen.raw, source))
    monkeypatch.setattr("affseg.inference.own_model._TILE", {2: (20, 20), 3: (8, 20, 20)})
    monkeypatch.setattr("affseg.analysis.classes.features.block_grid", lambda ndim: (5, 50, 50)[-ndim:])
    features = describe_objects(extractor, raw, as_labels(specimen.labels, source), NO_MONITOR)

    whole, by_plane, maps = torch.from_numpy(raw.read(raw.image.box, 0)[0]), settings.data.by_plane, []
    for level in extractor.model.network.encode(whole.transpose(0, 1) if by_plane else whole[None]):
        level = level.transpose(0, 1)[None] if by_plane else level
        maps.append(torch.nn.functional.interpolate(level, specimen.raw.shape)[0].numpy())
    regions = measure.regionprops(specimen.labels)
    assert features.ids.tolist() == [region.label for region in regions]
    expected = [np.concatenate(maps)[:, specimen.labels == region.label].mean(1) for region in regions]
    np.testing.assert_allclose(features.values[:, PLAIN:], expected, atol=1e-4)
    np.testing.assert_allclose(np.exp(features.values[:, 0]), [region.area for region in regions], rtol=1e-4)


def clusters(rng, counts):
    """Three classes, which differ far less along two features than all objects do along a third."""
    classes = np.repeat(np.arange(len(counts)), counts)
    features = (
        rng.normal(size=(len(classes), 3)) * (0.2, 0.2, 2) + np.array([(0, 0, 0), (1.5, 0, 0), (0, 1.5, 0)])[classes]
    )
    return features, classes


def test_unclicked_objects_help_a_few_examples():
    features, classes = clusters(np.random.default_rng(0), (200, 100, 20))
    clicked = np.concatenate([np.flatnonzero(classes == number)[:4] for number in range(3)])
    fit = fit_last_layer(features[clicked], classes[clicked], Population.of(features, np.ones(3)))
    assert np.mean(fit.layer.chances(features).argmax(1) == classes) > 0.98
    assert (fit.right, fit.held_back) == (12, 12)
    assert fit.rounds > 0


def test_training_stops_before_natural_groups_override_the_examples():
    rng = np.random.default_rng(0)
    # The objects fall into two groups, but the user's classes part within the first. The groups are 62% right.
    features = np.append(rng.normal(0, 1, 300), rng.normal(6, 1, 100))[:, None]
    classes, clicked = (features[:, 0] > 0).astype(int), np.arange(20)
    fit = fit_last_layer(features[clicked], classes[clicked], Population.of(features, np.ones(1)))
    assert np.mean(fit.layer.chances(features).argmax(1) == classes) > 0.85


@pytest.mark.parametrize("features", [np.eye(2), np.ones((2, 2))], ids=["unlike", "alike"])
def test_one_example_of_each_class_is_enough(features):
    fit = fit_last_layer(features, np.arange(2), Population.of(features, np.ones(2)))
    chances = fit.layer.chances(features)
    assert fit.held_back == 0
    assert (np.diag(chances) >= 0.5).all()
