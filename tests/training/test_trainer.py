import pytest
import torch
from training.builders import dense, pair_of, same_tensors, trainer_of

from affseg.errors import TrainingError
from affseg.progress import Monitor
from affseg.settings.choices import FIELDS
from affseg.settings.schema import TrainingSettings
from affseg.training.optimisers import learning_rate

from helpers import cells, nuclei


def run_out_of_memory(trainer, above):
    def refuse(network, inputs):
        if inputs[0].numel() > above:
            raise torch.OutOfMemoryError("CUDA out of memory")

    trainer.network.register_forward_pre_hook(refuse)


@pytest.mark.parametrize("specimen", [cells, nuclei])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_step_on_the_meta_device_mixes_up_no_devices(specimen, sparse):
    choices = {key: True for key in FIELDS if f"{key}_strength" in FIELDS} | {"training.batch": 16}
    pair = pair_of(specimen().raw, specimen().labels, sparse=sparse)
    trainer = trainer_of(pair, choices | {"targets.balance": True}, "meta")
    assert trainer.step().is_meta
    assert all(weight.is_meta for weight in trainer.freeze().network.parameters())


def test_the_loss_falls():
    trainer = trainer_of(dense())
    losses = torch.stack([trainer.step() for _ in range(40)])
    assert losses[-5:].mean() < 0.9 * losses[:5].mean()


def test_a_frozen_model_does_not_follow_the_trainer():
    trainer = trainer_of(dense())
    trainer.step()
    frozen = trainer.freeze()
    weights = {name: tensor.clone() for name, tensor in frozen.network.state_dict().items()}
    trainer.step()
    assert frozen.info.step == 1
    assert same_tensors(frozen.network.state_dict(), weights)
    assert not same_tensors(trainer.freeze().network.state_dict(), weights)


def test_out_of_memory_shrinks_the_batch_and_then_the_patch_and_says_so():
    notices = []
    trainer = trainer_of(dense(), {"training.batch": 2, "training.patch": (128, 128)}, monitor=Monitor(notices.append))
    run_out_of_memory(trainer, above=64 * 64)
    assert trainer.step().isfinite()
    options = trainer.settings.training
    assert (options.batch, options.accumulate, options.patch, trainer.steps) == (1, 2, (64, 64), 1)
    assert ["batches of 1" in notices[0].text, "patches of 64 x 64" in notices[1].text] == [True, True]


def test_out_of_memory_at_the_smallest_size_is_a_clear_error():
    trainer = trainer_of(dense())
    run_out_of_memory(trainer, above=0)
    with pytest.raises(TrainingError, match="even for the smallest patch"):
        trainer.step()


@pytest.mark.parametrize(("schedule", "halfway"), [("cosine", 0.505), ("exponential", 0.1)])
def test_a_schedule_runs_over_the_budget_or_else_over_the_decay_steps(schedule, halfway):
    options = TrainingSettings(schedule=schedule, learning_rate=2, decay_steps=10_000)
    assert learning_rate(options, 5_000, None) == learning_rate(options, 9_000, 0.5) == pytest.approx(2 * halfway)
    assert learning_rate(options, 10**6, None) == pytest.approx(0.02)
