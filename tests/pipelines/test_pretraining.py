import numpy as np
import pytest
import torch
from training.builders import RecordedTraining, image_of, same_tensors
from training.projects import pretrained

import affseg
from affseg.cli.main import main
from affseg.errors import InputError
from affseg.network.model import ModelInfo, load_model
from affseg.progress import NO_MONITOR, Notice
from affseg.settings.choices import apply
from affseg.settings.schema import Settings
from affseg.store.snapshots import list_snapshots, read_snapshot
from affseg.training.pretraining.loop import raw_sampler
from affseg.training.trainer import Trainer

from helpers import cells, nuclei, write_zarr

SHOWN = {"contrastive": {"embedding"}, "denoising": {"noisy", "denoised"}, "simulated": {"affinities"}}
SMALL = {"training.patch": (48, 48), "network.depth": 2}


def trainer_of(objective, raw, choices=None, device="cpu"):
    settings = apply(Settings(), {"training.patch": (48, 48), "training.mixed_precision": False} | (choices or {}))
    image = image_of(raw)
    info = ModelInfo.of(settings, image).model_copy(update={"pretraining": objective})
    return Trainer(info, raw_sampler([image], settings, NO_MONITOR), torch.device(device), NO_MONITOR)


@pytest.mark.parametrize("objective", SHOWN)
def test_the_loss_falls(objective):
    trainer = trainer_of(objective, cells().raw, {"network.width": 8})
    losses = torch.stack([trainer.step() for _ in range(40)])
    assert losses[-10:].mean() < 0.9 * losses[:10].mean()


def test_matching_points_show_the_same_place_in_both_views():
    intensities = {f"augment.{name}": False for name in ("contrast", "brightness", "gamma", "noise", "blur")}
    ramp = np.add.outer(np.arange(150.0), 0.3 * np.arange(150.0))
    views, (first, second) = trainer_of("contrastive", ramp, intensities).objectives[0].get(0)
    assert len(first) > 100
    assert (first != second % (views.numel() // 2)).any()
    # Half a pixel of the ramp either way, in each view.
    torch.testing.assert_close(views.flatten()[first], views.flatten()[second], atol=0.008, rtol=0)


@pytest.mark.parametrize("objective", SHOWN)
@pytest.mark.parametrize("kind", ["channels", "volume"])
def test_snapshots_show_what_is_learned_whatever_the_axes_and_nan(tmp_path, objective, kind):
    raw = np.stack([cells().raw[:70, :90]] * 2).astype(np.float32) if kind == "channels" else 1.0 * nuclei().raw
    raw[..., :9] = np.nan
    choices = {"pretrain.objective": objective, "pretrain.diameter": 12, "snapshots.interval": 100}
    size = SMALL if kind == "channels" else {"training.patch": (8, 16, 16), "network.depth": 2}
    pretrained(tmp_path, [image_of(raw, "cyx" if kind == "channels" else "zyx")], choices | size, steps=1)
    snapshot = read_snapshot(*list_snapshots(tmp_path / "pretraining" / "snapshots"))
    arrays = {"raw": snapshot.raw[0]} | {name: output.prediction[0] for name, output in snapshot.outputs.items()}
    assert arrays.keys() == {"raw"} | SHOWN[objective]
    assert all(np.isfinite(a).all() and a.std() > 0 and a.shape[1:] == arrays["raw"].shape[1:] for a in arrays.values())


@pytest.mark.parametrize("objective", SHOWN)
def test_going_on_gives_the_weights_of_an_unbroken_run(tmp_path, objective):
    arguments = [image_of(cells().raw)], SMALL | {"pretrain.objective": objective}
    pretrained(tmp_path / "broken", *arguments, steps=1)
    broken, whole = pretrained(tmp_path / "broken", *arguments), pretrained(tmp_path / "whole", *arguments, steps=3)
    assert same_tensors(broken.network.state_dict(), whole.network.state_dict())


def test_another_objective_starts_over_and_keeps_the_earlier_one(tmp_path):
    pretrained(tmp_path, [image_of(cells().raw)], SMALL | {"pretrain.objective": "denoising"})
    model = pretrained(tmp_path, [image_of(cells().raw)], SMALL | {"pretrain.objective": "contrastive"}, steps=1)
    assert (model.info.pretraining, model.info.step) == ("contrastive", 1)
    assert list(tmp_path.glob("pretraining/earlier/*/best.safetensors"))


def test_the_command_gives_a_start_for_training_that_cannot_segment_by_itself(tmp_path, capsys):
    project, raw = tmp_path / "project", write_zarr(tmp_path / "raw.zarr", cells().raw)
    settings = ["--set=pretrain.objective=denoising", "--set=network.width=4", "--device=cpu"]
    assert main(["pretrain", str(project), "--raw", str(raw), "--seconds=0.01", *settings]) == 0
    for command in ("predict", "segment"):
        assert main([command, str(project), str(raw), str(tmp_path / "out.zarr")]) == 2
        assert "has only been pretrained (denoising), so it cannot find objects" in capsys.readouterr().err
    stem = load_model(project, torch.device("cpu"), allow_pretrained=True).network.stem.weight
    choices = {"training.freeze_encoder": True, "validation.share": 0}
    for folder, start in ((tmp_path / "other", project), (project, None)):
        training = RecordedTraining(folder, choices=choices, steps=1, start=start).run()
        assert torch.equal(training.model.network.stem.weight, stem)
        assert (
            "random weights: boundary_head, descriptor_head. Not used: side_heads" in training.events_of(Notice)[0].text
        )
    assert affseg.segment(project, cells().raw[:48, :48], device="cpu").shape == (48, 48)
    assert main(["pretrain", str(project), "--raw", str(raw)]) == 2
    assert "has been trained on labels already" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("raws", "cause"),
    [([np.ones((64, 64))], "blank or NaN"), ([cells().raw, nuclei().raw], "same dimensions")],
)
def test_unfit_images_are_refused_before_anything_is_written(tmp_path, raws, cause):
    with pytest.raises(InputError, match=cause):
        pretrained(tmp_path / "project", list(map(image_of, raws)))
    assert not (tmp_path / "project").exists()
