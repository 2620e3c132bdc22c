import pytest
import torch
from training.builders import dense, image_of, same_tensors, trainer_of

from affseg.errors import InputError
from affseg.network.model import load_model
from affseg.network.tensor_files import read_tensors, write_tensors

from helpers import cells, nuclei

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model():
    return trainer_of(dense(), {"segment.threshold": 0.7}).freeze()


def test_a_saved_model_comes_back_with_its_weights_and_settings(model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors", CPU)
    assert loaded.info == model.info
    assert same_tensors(loaded.network.state_dict(), model.network.state_dict())


@pytest.mark.parametrize("kept", [0, 4, 200, -10])
def test_a_model_that_was_cut_short_is_refused(model, tmp_path, kept):
    model.save(path := tmp_path / "model.safetensors")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match="is damaged"):
        load_model(path, CPU)


def test_a_model_from_a_newer_version_asks_for_an_upgrade(model, tmp_path):
    model.save(path := tmp_path / "model.safetensors")
    weights, metadata = read_tensors(path)
    write_tensors(path, weights, metadata | {"format_version": 999})
    with pytest.raises(InputError, match="Upgrade"):
        load_model(path, CPU)


def test_images_with_other_dimensions_or_channels_are_refused(model):
    with pytest.raises(InputError, match="for 2D images"):
        model.fitted_to(image_of(nuclei().raw))
    with pytest.raises(InputError, match="takes 1 channel"):
        model.fitted_to(image_of(cells().raw[None].repeat(2, 0), "cyx"))


def test_a_trained_model_takes_only_watershed_settings(model):
    assert model.adjusted({"segment.threshold": 0.2}).settings.segment.threshold == 0.2
    with pytest.raises(InputError, match="only on training"):
        model.adjusted({"training.batch": 3})
