"""Taking a snapshot: a frozen model's prediction for one labelled box, with its targets and loss gradient."""

import numpy as np
import torch

from affseg.annotation.survey import SPOT, BlockKey
from affseg.geometry import Box, with_z
from affseg.inference.own_model import NetworkPredictor
from affseg.network.losses import total_loss
from affseg.network.model import Model
from affseg.network.outputs import WATERSHED_INPUTS
from affseg.store.snapshots import Snapshot
from affseg.training.objectives import make_targets
from affseg.training.sampler import Sampler


def snapshot_place(sampler: Sampler, model: Model, near: BlockKey | None) -> BlockKey:
    """A box around the labelled spot closest to `near`, or to the middle of the first labelled picture."""
    rows = sampler.spots.rows
    number, sample, box = near or (rows[0, 0], rows[0, 1], sampler.cache.pairs[rows[0, 0]].region)
    same_picture = rows[(rows[:, :2] == (number, sample)).all(1)]
    rows = same_picture if len(same_picture) else rows
    number, sample, *corner = rows[np.argmin(np.abs(rows[:, 2:] - box.centre).sum(1))].tolist()
    shape = (4, 160, 160) if model.settings.ndim == 3 else with_z((256, 256), len(corner), 1)
    whole = sampler.cache.pairs[number].raw.box
    centre = np.add(corner, with_z((SPOT // 2, SPOT // 2), len(corner), 0))
    return number, sample, Box.around(centre, shape).moved_into(whole) & whole


def take_snapshot(sampler: Sampler, model: Model, place: BlockKey) -> Snapshot:
    """A snapshot of the box. It is not augmented, so that it lies on the raw image and draws no random number."""
    number, sample, box = place
    pair, settings = sampler.cache.pairs[number], model.settings
    predictor = NetworkPredictor(model, sampler.cache.raws[number])
    context = predictor.context(box)
    raw = predictor.network_input(context, sample)[0]
    # Targets depend on far less around the box than the network does.
    erosion = with_z([settings.targets.grow_boundary] * 2, len(box.shape), 0)
    reach = np.abs(predictor.offsets).max(0) + erosion
    near, keep = predictor.output_box(box.grow(reach.tolist()), context)
    codes = torch.from_numpy(sampler.cache.read(number, sample, near)[1]).to(model.device).view(len(raw), *keep.shape)
    targets = make_targets(codes, settings, pair.raw.voxel_size, sparse=pair.sparse)
    logits = model.network(raw, targets.values.names, keep).map(torch.Tensor.requires_grad_)
    total_loss(logits, targets, settings).backward()
    gradients = logits.map(lambda tensor: tensor.grad)
    predicted = logits.map(lambda tensor: tensor.detach().clone()).activate_()
    tensors = {
        "raw": raw[:, :, *keep.slices],
        "labels": codes.clamp(min=0)[:, None],
        "target": targets.values["affinities"],
        "affinities": predicted["affinities"],
        "weights": targets.weights["affinities"],
        "gradient": gradients["affinities"],
    }
    for name in targets.values.names:
        if name not in WATERSHED_INPUTS:
            head = predicted.spec[name].head
            tensors[name] = model.network.at_full_size(head, predicted[name])
            tensors[f"target_{name}"] = model.network.at_full_size(head, targets.values[name])
    inner = box.within(near)
    arrays = {name: t[0].cpu().numpy().reshape(-1, *near.shape)[:, *inner] for name, t in tensors.items()}
    return Snapshot(model.info.step, number, sample, box, predictor.offsets, arrays)
