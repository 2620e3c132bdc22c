import numpy as np
import pytest
import torch
from training.builders import RecordedTraining, dense, pair_of, same_tensors

import affseg
from affseg.errors import InputError
from affseg.network.model import load_model
from affseg.progress import Notice

from helpers import cells, flat_nuclei, nuclei

UNSCORED = {"validation.share": 0}
SAME_WIDTH = UNSCORED | {"network.width": 12}


def weights_of(folder):
    return load_model(folder, torch.device("cpu")).network.state_dict()


def test_fine_tuning_begins_where_the_model_was_and_takes_its_shape(tmp_path, trained):
    other = cells(1)
    settings = {"training.learning_rate": 1e-9, "network.effort": "thorough"} | UNSCORED
    model = affseg.train(tmp_path, other.raw, other.labels, start=trained, steps=1, settings=settings, device="cpu")
    torch.testing.assert_close(model.network.state_dict(), weights_of(trained))


def test_a_model_of_like_objects_is_changed_gently_and_leaves_its_tuned_watershed_behind(tmp_path, trained):
    start, few, unlike = tmp_path / "start.safetensors", cells(1, (96, 96)), flat_nuclei()
    load_model(trained, torch.device("cpu")).adjusted({"segment.threshold": 0.25}).save(start)

    def used(name, specimen, settings=UNSCORED):
        model = affseg.train(tmp_path / name, specimen.raw, specimen.labels, start=start, steps=1, settings=settings)
        return model.settings.training.learning_rate, model.settings.segment.threshold

    quick = UNSCORED | {"network.effort": "quick"}
    assert used("like", few, quick) == used("like", few, quick) == (0.001, 0.55)
    assert used("unlike", unlike, quick) == (0.018, 0.65)
    assert used("chosen", few, UNSCORED | {"training.learning_rate": 0.02, "segment.threshold": 0.6}) == (0.02, 0.6)


@pytest.mark.parametrize("optimiser", ["muon", "adamw", "sgd"])
def test_frozen_weights_do_not_move_and_all_others_do(tmp_path, trained, optimiser):
    choices = SAME_WIDTH | {"training.freeze_encoder": True, "training.optimiser": optimiser}
    for _ in range(2):
        training = RecordedTraining(tmp_path, choices=choices, steps=2, start=trained).run()
    after = training.model.network.state_dict()
    still = {name for name, before in weights_of(trained).items() if torch.equal(before, after[name])}
    assert still == {name for name in after if name.startswith(("stem.", "encoder.", "down."))}
    assert training.model.info.step == 4


def test_the_report_names_what_was_adapted(tmp_path, trained):
    pair = pair_of(np.stack([cells().raw] * 2), cells().labels, axes="cyx")
    (notice,) = RecordedTraining(tmp_path, pair, SAME_WIDTH, steps=1, start=trained).run().events_of(Notice)
    assert notice.text == f"Starting from {trained}: 16 of 17 layers fit as they are. Adapted: stem."


def test_a_2d_model_starts_a_3d_one(tmp_path, trained):
    training = RecordedTraining(
        tmp_path, dense(nuclei()), SAME_WIDTH, steps=1, start=trained / "best.safetensors"
    ).run()
    assert training.model.settings.ndim == 3
    assert "random" not in training.events_of(Notice)[0].text


@pytest.mark.parametrize(
    ("choices", "start", "cause"),
    [
        ({"network.width": 5}, "", "None of the weights of .* fits"),
        ({}, "curves.csv", "is not a safetensors file"),
        ({"training.freeze_encoder": True}, None, "has learned nothing yet"),
    ],
)
def test_a_useless_start_is_refused_before_anything_is_written(tmp_path, trained, choices, start, cause):
    with pytest.raises(InputError, match=cause):
        RecordedTraining(
            tmp_path / "new", choices=choices, steps=1, start=None if start is None else trained / start
        ).run()
    assert not (tmp_path / "new").exists()


def test_a_trained_project_is_not_overwritten_by_another_start(tmp_path, trained):
    RecordedTraining(tmp_path, choices=UNSCORED, steps=1).run()
    before = weights_of(tmp_path)
    with pytest.raises(InputError, match="has been trained already, and did not start from"):
        RecordedTraining(tmp_path, steps=1, start=trained).run()
    assert same_tensors(weights_of(tmp_path), before)
