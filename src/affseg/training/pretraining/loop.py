"""The pretraining loop: early stopping by the loss, and snapshots that show what each task has learned."""

import numpy as np
from torch import Tensor
from torch.nn import functional

from affseg.inference.own_model import NetworkPredictor
from affseg.network.model import Model
from affseg.store.snapshots import Snapshot
from affseg.training.loop import TrainingLoop
from affseg.training.pretraining.tasks import found_noise, grainy_noise
from affseg.training.snapshot import snapshot_place

#: The loss is noisy, so it is averaged over this many steps to see whether it still falls.
_VALIDATION_INTERVAL = 200


class PretrainingLoop(TrainingLoop):
    """There are no labels to validate on, so the latest model is the one that is saved."""

    def _finish(self) -> Model:
        if self._trainer.settings.snapshots.interval:
            self._snapshot()
        self._save()
        return self._trainer.freeze()

    def _next_validation_step(self) -> int:
        return self._validated_step + (self._trainer.settings.validation.interval or _VALIDATION_INTERVAL)

    def _validate(self) -> None:
        self._update_early_stopping(self._loss_metric())

    def _take_snapshot(self, model: Model) -> Snapshot:
        number, sample, box = snapshot_place(self._trainer.sampler, model, self._control.focus)
        predictor = NetworkPredictor(model, self._trainer.sampler.cache.raws[number])
        context = predictor.context(box)
        tensors = _outputs(model, predictor.network_input(context, sample)[0])
        inner = box.within(context)
        arrays = {name: t[0].cpu().numpy().reshape(-1, *context.shape)[:, *inner] for name, t in tensors.items()}
        if "embedding" in arrays:
            arrays["embedding"] = _principal_colours(arrays["embedding"])
        return Snapshot(model.info.step, number, sample, box, predictor.offsets, arrays)


def _outputs(model: Model, raw: Tensor) -> dict[str, Tensor]:
    network = model.network
    if model.info.pretraining == "contrastive":
        return {"raw": raw, "embedding": functional.normalize(network(raw, ["embedding"])["embedding"])}
    if model.info.pretraining == "denoising":
        noisy = raw + grainy_noise(np.random.default_rng(0), raw, level=0.2, grain=1)
        return {"raw": raw, "noisy": noisy, "denoised": noisy - found_noise(network, noisy)}
    return {"raw": raw, "affinities": network(raw, ["affinities"])["affinities"].sigmoid()}


def _principal_colours(embedding: np.ndarray) -> np.ndarray:
    """(3, *space) in 0-1: the three directions in which an embedding, (size, *space), varies most."""
    points = embedding.reshape(len(embedding), -1)
    points = points - points.mean(1, keepdims=True)
    directions = np.linalg.eigh(points @ points.T)[1][:, :-4:-1]
    # A direction's sign is arbitrary, and would make the colours flip from one snapshot to the next.
    colours = (directions * np.where(directions.sum(0) < 0, -1, 1)).T @ points
    scaled = 0.5 + colours / (4 * colours.std(1, keepdims=True) + 1e-9)
    return scaled.clip(0, 1).reshape(3, *embedding.shape[1:]).astype(np.float32)
