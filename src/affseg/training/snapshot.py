"""Taking a snapshot: what a frozen model makes of one labelled box, beside what it should have made."""

import numpy as np
import torch

from affseg.annotation.survey import SPOT, BlockKey
from affseg.geometry import Box
from affseg.inference.predict import Predictor, at_full_size
from affseg.network.losses import total_loss
from affseg.network.model import Model
from affseg.store.snapshots import Snapshot
from affseg.training.batches import make_targets
from affseg.training.sampler import Sampler


def snapshot_place(sampler: Sampler, model: Model, near: BlockKey | None) -> BlockKey:
    """A box around the labelled spot closest to `near`, or to the middle of the first labelled picture."""
    rows = sampler.spots.rows
    number, sample, box = near or (rows[0, 0], rows[0, 1], sampler.cache.pairs[rows[0, 0]].region)
    same_picture = rows[(rows[:, :2] == (number, sample)).all(1)]
    rows = same_picture if len(same_picture) else rows
    number, sample, *corner = rows[np.argmin(np.abs(rows[:, 2:] - box.centre).sum(1))].tolist()
    shape = (4, 160, 160) if model.settings.ndim == 3 else (1, 256, 256)[-len(corner) :]
    whole = sampler.cache.pairs[number].raw.box
    centre = np.add(corner, (0, SPOT // 2, SPOT // 2)[-len(corner) :])
    return number, sample, Box.around(centre, shape).moved_into(whole) & whole


def take_snapshot(sampler: Sampler, model: Model, place: BlockKey) -> Snapshot:
    """The box is not augmented, so that it lies on the raw image, and no random number is drawn for it."""
    number, sample, box = place
    pair, settings = sampler.cache.pairs[number], model.settings
    predictor = Predictor(model, sampler.cache.raws[number])
    context = predictor.context(box)
    raw = predictor.network_input(context, sample)[0]
    # Targets depend on far less around the box than the network does.
    reach = np.abs(predictor.offsets).max(0) + np.array([0, 1, 1][-len(box.shape) :]) * settings.targets.grow_boundary
    near, keep = predictor.kept_part(box.grow(reach.tolist()), context)
    logits, descriptors = model.network(raw, keep)
    raw = raw[:, :, *keep.slices]
    codes = torch.from_numpy(sampler.cache.read(number, sample, near)[1]).to(model.device).view_as(raw[:, 0])
    targets = make_targets(codes, settings, pair.raw.voxel_size, sparse=pair.sparse)
    (gradient,) = torch.autograd.grad(total_loss(logits.requires_grad_(), descriptors, targets, settings), logits)
    tensors = {
        "raw": raw,
        "labels": codes.clamp(min=0)[:, None],
        "target": targets.boundaries[:, :-1],
        "affinities": logits.detach()[:, :-1].sigmoid(),
        "weights": targets.boundary_weights[:, :-1],
        "gradient": gradient[:, :-1],
    }
    if targets.descriptors is not None:
        tensors["descriptors"] = at_full_size(descriptors.sigmoid(), settings)
        tensors["target_descriptors"] = at_full_size(targets.descriptors, settings)
    inner = box.within(near)
    arrays = {name: t[0].cpu().numpy().reshape(-1, *near.shape)[:, *inner] for name, t in tensors.items()}
    return Snapshot(model.info.step, number, sample, box, predictor.offsets, arrays)
