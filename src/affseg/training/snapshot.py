"""Taking snapshots: a frozen model's outputs for a labelled box or a batch, with targets, loss weights and gradient."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from torch import Tensor

from affseg.annotation.pair import Pair
from affseg.annotation.voxel_classes import LAST_NUMBER, ClassMarks
from affseg.geometry import Box, with_z
from affseg.inference.normalise import NormalisedImage
from affseg.inference.own_model import NetworkPredictor
from affseg.network.losses import Targets, class_loss, density_loss, total_loss
from affseg.network.model import Model
from affseg.network.outputs import Output
from affseg.network.unet import OutputTensors, UNet
from affseg.ops.codes import HIDDEN
from affseg.settings.schema import Settings
from affseg.store.snapshots import OutputMaps, Place, Snapshot
from affseg.training.objectives import (
    AffinityObjective,
    GeneralStartObjective,
    Objective,
    make_density_targets,
    make_targets,
)

#: Of a larger batch, only the first patches are kept.
_MAX_BATCH_VOXELS = 2**18

#: An output's prediction, target, loss weights and gradient, each (batch, channels, *space).
_Maps = list[Tensor]


@dataclass(frozen=True)
class _Term:
    """A part of the loss, as a function of the logits. Its `truth` is `Targets`, or each voxel's class."""

    truth: Targets | Tensor
    loss: Callable[[OutputTensors], Tensor]


@dataclass(frozen=True)
class LabelledImage:
    """An image as the network reads it, with all the labels that its targets are made from."""

    pair: Pair
    raw: NormalisedImage
    #: Whether the training data, of which this is a part, is labelled sparsely.
    sparse: bool
    marks: ClassMarks | None = None
    #: The name of the class that each number of the `marks` stands for.
    class_names: Mapping[int, str] = field(default_factory=dict)
    #: The same image, with the density of its dots as codes.
    dots: Pair | None = None

    def targets(self, codes: np.ndarray, settings: Settings, device: torch.device) -> Targets:
        """The targets for the `codes` of a box, (*space). For a 2D network, each plane is a patch."""
        batch = torch.from_numpy(codes).to(device).view(-1, *codes.shape[-settings.ndim :])
        return make_targets(batch, settings, self.pair.raw.voxel_size, sparse=self.sparse)

    def classes(self, box: Box, sample: int, names: Sequence[str]) -> np.ndarray:
        """For each voxel of `box`, the index in `names` of the class that is marked there, or -1."""
        lut = np.full(LAST_NUMBER + 1, -1)
        for number, name in self.class_names.items():
            if name in names:
                lut[number] = names.index(name)
        return lut[self.marks.read_codes(box, sample).clip(0)] if self.marks else np.full(box.shape, -1)


def target_reach(settings: Settings, ndim: int) -> list[int]:
    """Along each of an image's `ndim` axes, how far from a voxel the labels decide its affinities."""
    reach = np.abs(settings.offsets).max(0) + settings.targets.grow_boundary
    return list(with_z(reach.tolist(), ndim, 0))


def snapshot_of_place(model: Model, image: LabelledImage, place: Place, hidden: Sequence[Box] = ()) -> Snapshot:
    """A snapshot that is not augmented, so it lies on the image. Labels in the `hidden` boxes count as unknown."""
    sample, box = place.sample, place.box
    predictor = NetworkPredictor(model, image.raw)
    context = predictor.context(box)
    raw, valid = predictor.network_input(context, sample)
    # Targets depend on far less around the box than the network does.
    near, keep = predictor.output_box(box.grow(target_reach(model.settings, len(box.shape))), context)

    def visible_codes(pair: Pair) -> np.ndarray:
        codes, inside = pair.read_codes(near, sample), near & pair.raw.box
        codes[inside.within(near)][~valid[inside.within(context)]] = HIDDEN
        for cell in hidden:
            codes[(cell & near).within(near)] = HIDDEN
        return codes

    codes = visible_codes(image.pair)
    terms = list(_terms_in_box(model, image, near, sample, codes))
    if model.info.can_count and image.dots:
        terms.append(_density_term(model, visible_codes(image.dots)))
    maps = _output_maps(model, raw, keep, terms)

    def cropped(tensor: Tensor) -> Tensor:
        channels_first = tensor.transpose(0, 1).reshape(-1, *near.shape)
        return channels_first[None, :, *box.within(near)]

    outputs = {output.name: _stored(output, list(map(cropped, parts))) for output, parts in maps.items()}
    labels = codes[None, None, *box.within(near)] if model.info.can_segment else None
    return Snapshot(model.info.step, place, predictor.offsets, _half(cropped(raw[:, :, *keep.slices])), labels, outputs)


def snapshot_of_batch(model: Model, batches: Sequence[tuple[Objective, Tensor, Targets | Tensor]]) -> Snapshot:
    """A snapshot of the patches of a step, which are those of each objective in turn."""
    raws, maps = [], []
    for objective, raw, truth in batches:
        kept = slice(max(_MAX_BATCH_VOXELS // raw[0, 0].numel(), 1))
        raws.append(raw[kept])
        term = _term_of(objective, raw[kept], truth.of(kept) if isinstance(truth, Targets) else truth[kept])
        maps.append(_output_maps(model, raw[kept], None, [term]))
    outputs = {
        output.name: _stored(output, [torch.cat(parts) for parts in zip(*(each[output] for each in maps), strict=True)])
        for output in maps[0]
    }
    return Snapshot(model.info.step, None, model.settings.offsets, _half(torch.cat(raws)), None, outputs)


def class_targets(classes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """One-hot targets (batch, count, *space) and weights (batch, 1, *space), from indices that are -1 if unknown."""
    return torch.stack([classes == n for n in range(count)], dim=1), classes[:, None] >= 0


def _term_of(objective: Objective, raw: Tensor, truth: Targets | Tensor) -> _Term:
    # An objective runs the network itself, so it is given one that answers with the logits at hand.
    return _Term(truth, lambda logits: objective.loss(cast(UNet, lambda *_: logits), raw, truth))


def _terms_in_box(model: Model, image: LabelledImage, box: Box, sample: int, codes: np.ndarray) -> Iterator[_Term]:
    """A term for each kind of label that the model learns from. `codes` are those of the objects in `box`."""
    info, settings = model.info, model.settings
    if info.can_segment:
        targets = image.targets(codes, settings, model.device)
        prior_weight = (GeneralStartObjective if info.started_from_general else AffinityObjective).prior_weight
        yield _Term(targets, lambda logits: total_loss(logits, targets, settings, prior_weight))
    if info.classes:
        classes = torch.from_numpy(image.classes(box, sample, info.classes)).to(model.device)
        classes = classes.view(-1, *box.shape[-settings.ndim :])
        yield _Term(classes, lambda logits: settings.targets.class_weight * class_loss(logits["classes"], classes))


def _density_term(model: Model, codes: np.ndarray) -> _Term:
    batch = torch.from_numpy(codes).to(model.device).view(-1, *codes.shape[-model.settings.ndim :])
    targets = make_density_targets(batch, model.settings)
    return _Term(targets, lambda logits: density_loss(logits, targets))


def _output_maps(model: Model, raw: Tensor, keep: Box | None, terms: Iterable[_Term]) -> dict[Output, _Maps]:
    """The maps of every output that the model declares. One that no term has a target for gets weights of 0."""
    spec = model.network.outputs.trained()
    logits = model.network(raw, spec.names, keep).map(Tensor.requires_grad_)
    known: dict[str, tuple[Tensor, Tensor]] = {}
    step = 1
    for term in terms:
        term.loss(logits).backward()
        if isinstance(truth := term.truth, Targets):
            known |= {name: (truth.values[name], truth.weights[name]) for name in truth.values.names}
            step = max(step, truth.descriptor_step)
        else:
            known["classes"] = class_targets(truth, len(model.info.classes))
    gradients = logits.map(lambda tensor: torch.zeros_like(tensor) if tensor.grad is None else tensor.grad)
    predicted = logits.map(lambda tensor: tensor.detach().clone()).activate_()
    maps = {}
    for output in spec:
        prediction, gradient = predicted[output.name], gradients[output.name]
        target, weights = known.get(output.name, (torch.zeros_like(prediction),) * 2)
        parts = [target.float(), weights.float().expand_as(target), gradient]
        if target.shape != prediction.shape:
            # Training compares this output only at every few pixels, and each of those stands for its block.
            parts[-1] = gradient[..., ::step, ::step]
            rows, columns = prediction.shape[-2:]
            parts = [p.repeat_interleave(step, -2).repeat_interleave(step, -1)[..., :rows, :columns] for p in parts]
        maps[output] = [model.network.at_full_size(output.head, part) for part in (prediction, *parts)]
    return maps


def _stored(output: Output, maps: _Maps) -> OutputMaps:
    *values, gradient = maps
    # Gradients are too small for float16. With the digits of bfloat16, they compress as well.
    rounded = gradient.cpu().bfloat16().float().numpy()
    prediction, target, weights = map(_half, values)
    return OutputMaps(output.channel_names, prediction, target, weights, rounded)


def _half(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().half().contiguous().numpy()
