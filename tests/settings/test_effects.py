"""Every setting changes something that a user can see. A new setting fails here until it is given a case."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from training.builders import RecordedTraining, dense, image_of, pair_of, trainer_of
from training.projects import marked_project, pretrained

import affseg
from affseg.settings.choices import FIELDS
from affseg.training import loop, trainer
from affseg.training.events import LabelsRead, SnapshotTaken, Validated

from helpers import cells, nuclei

SMALL = {"training.patch": (32, 32), "network.depth": 2}
SMALL_VOLUME = {"training.patch": (8, 32, 32), "network.depth": 2, "data.thick_planes": False}


def learned(pair, choices, steps=3):
    """The weights of the model in use after a few steps."""
    learner = trainer_of(pair, choices)
    for _ in range(steps):
        learner.step()
    return torch.cat([weight.flatten() for weight in learner.freeze().network.parameters()]).tolist()


def weights(choices):
    return learned(dense(), SMALL | choices)


def network(choices):
    return learned(dense(), choices, steps=0)


def many_patches(choices):
    return learned(dense(), SMALL | {"training.batch": 24} | choices, steps=2)


def volume(choices):
    return learned(dense(nuclei()), SMALL_VOLUME | {"training.batch": 8} | choices, steps=1)


def few_labels(choices):
    labels = nuclei().labels
    return learned(pair_of(nuclei().raw, labels * (labels % 3 == 0), sparse=True), SMALL_VOLUME | choices)


def history(choices):
    """What a short job that stops by itself tells, and what it leaves in the project."""
    quick = {"validation.share": 0, "validation.interval": 1, "validation.patience": 2, "validation.min_change": 10}
    with tempfile.TemporaryDirectory() as folder:
        training = RecordedTraining(Path(folder), choices=SMALL | quick | choices).run()
        files = [len(list(part.glob("step*"))) for part in (training.project.checkpoints, training.project.snapshots)]
    scored = [event.point.step for event in training.events_of(Validated)]
    return files, scored, len(training.events_of(SnapshotTaken)), training.events_of(LabelsRead)


def pretraining(choices):
    with tempfile.TemporaryDirectory() as folder:
        model = pretrained(Path(folder), [image_of(cells().raw)], SMALL | choices, steps=1)
    return model.network.stem.weight.tolist()


def with_classes(choices):
    with tempfile.TemporaryDirectory() as folder:
        pair = marked_project(Path(folder))[0].pair
        model = RecordedTraining(Path(folder), pair, SMALL | {"validation.share": 0} | choices, steps=1).run().model
    return model.network.stem.weight.tolist()


def objects(choices, model):
    return affseg.segment(model, cells(1, (96, 96)).raw, settings=choices, device="cpu").read().tolist()


#: For each setting: what to look at, two values, and any settings that it needs in order to act.
CASES = {
    "data.objects_fill": (objects, True, False),
    "data.thick_planes": (volume, True, False, {"targets.grow_boundary": 1}),
    "data.by_plane": (lambda choices: learned(dense(nuclei()), choices, steps=0), True, False),
    "data.whole_objects": (few_labels, True, False),
    "data.percentiles": (weights, (1, 99), (20, 80)),
    "network.effort": (network, "quick", "thorough"),
    "network.width": (network, 4, 6),
    "network.growth": (network, 1, 2),
    "network.depth": (network, 1, 2),
    "network.stem": (network, (1, 1), (2, 2)),
    "network.pooling": (network, [(2, 2)], [(3, 3)]),
    "network.kernels": (network, [(3, 3)], [(5, 5)]),
    "targets.long_offsets": (weights, [(0, -3)], [(0, -5)]),
    "targets.grow_boundary": (weights, 0, 2),
    "targets.balance": (weights, True, False),
    "targets.contact_weight": (weights, 1, 5),
    "targets.loss": (weights, "bce", "mse"),
    "targets.short_weight": (weights, 1, 5),
    "targets.long_weight": (weights, 1, 5),
    "targets.foreground_weight": (weights, 1, 5),
    "targets.descriptor_weight": (weights, 1, 5),
    "targets.descriptor_sigma": (weights, 2, 6, {"targets.descriptor_weight": 1}),
    "targets.class_weight": (with_classes, 1, 5),
    "augment.warped_share": (many_patches, 0, 1),
    "training.patch": (weights, (32, 32), (64, 64)),
    "training.batch": (weights, 1, 2),
    "training.accumulate": (weights, 1, 2),
    "training.optimiser": (weights, "adamw", "sgd"),
    "training.learning_rate": (weights, 0.001, 0.01),
    "training.weight_decay": (weights, 0, 0.5),
    "training.schedule": (weights, "constant", "cosine", {"training.decay_steps": 3}),
    "training.decay_steps": (weights, 3, 30, {"training.schedule": "cosine"}),
    "training.mixed_precision": (weights, True, False),
    "training.freeze_encoder": (weights, True, False),
    "training.keep_checkpoints": (history, 1, 2),
    "training.seed": (weights, 0, 1),
    "pretrain.objective": (pretraining, "contrastive", "denoising"),
    "pretrain.diameter": (pretraining, 20, 24),
    "pretrain.objects": (
        pretraining,
        "separate",
        "filling",
        {"data.percentiles": (1, 99), "targets.contact_weight": 1},
    ),
    "validation.share": (history, 0, 0.3),
    "validation.interval": (history, 1, 2),
    "validation.patience": (history, 1, 2),
    "validation.min_change": (history, 0, 10, {"validation.patience": 1, "validation.interval": 4}),
    "snapshots.interval": (history, 0, 1e-9),
    "snapshots.keep": (history, 1, 2, {"snapshots.interval": 1e-9}),
    "segment.threshold": (objects, 0.05, 0.95),
    "segment.foreground": (objects, 0, 1, {"data.objects_fill": False}),
    "segment.certainty": (objects, 0, 1, {"data.objects_fill": False, "segment.foreground": 0}),
    "segment.seeds": (objects, "distance", "mutex", {"segment.threshold": 1, "segment.min_size": 0}),
    "segment.min_size": (objects, 0, 500),
}
for switch in (key for key in FIELDS if f"{key}_strength" in FIELDS):
    look = volume if switch in ("augment.slipped_planes", "augment.missing_planes") else many_patches
    CASES[switch] = (look, True, False, {f"{switch}_strength": 1 if switch == "augment.slipped_planes" else 0.5})
    CASES[f"{switch}_strength"] = (look, 0.1, 2 if switch == "augment.slipped_planes" else 0.5, {switch: True})


@pytest.mark.parametrize("key", sorted(FIELDS.keys() | CASES.keys()))
def test_every_setting_has_an_effect(key, request, monkeypatch):
    assert key in CASES, f"Add a case that shows what {key} does."
    monkeypatch.setattr(loop, "_FIRST_SNAPSHOT_SECONDS", 0)
    # Any processor can emulate this type, though only some are faster with it.
    monkeypatch.setattr(trainer, "fast_dtype", lambda device: torch.bfloat16)
    look, first, second, *needs = CASES[key]
    if look is objects:
        look = functools.partial(objects, model=request.getfixturevalue("trained"))
    context = needs[0] if needs else {}
    assert look(context | {key: first}) != look(context | {key: second})


@pytest.mark.parametrize(
    "look", [weights, network, many_patches, volume, few_labels, history, pretraining, with_classes]
)
def test_nothing_differs_when_no_setting_does(look):
    np.testing.assert_equal(look({}), look({}))
