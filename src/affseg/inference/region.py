"""The part of an image that a model is to work on: all of it, a box, the inside of a mask, or both."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from affseg.annotation.placement import PlacedLabels
from affseg.blockwise.plan import Block, BlockPlan
from affseg.geometry import Box
from affseg.inference.identity import InputState
from affseg.inference.normalise import varies
from affseg.inference.own_model import AnyModel, as_affinity_model
from affseg.inference.predictor import Prediction, Predictor
from affseg.network.outputs import WATERSHED_INPUTS
from affseg.progress import NO_MONITOR, Monitor
from affseg.store.image import Image, Labels, cropped
from affseg.store.keys import key_of

#: Raised whenever blocks would be made in another way, so that no job is resumed with a mixture.
_METHOD = 1
#: The voxels of a block that are read first, and how far around it one value must reach for it to be blank.
_PROBE, _BLANK_MARGIN = (1, 16, 16), (8, 128, 128)


class Region(Predictor):
    """A predictor that presents a `box` of one `sample`, or of all, as the whole `image`. It can be pickled.

    The network still sees what lies around the box, and intensities are still scaled by all of `raw`.
    """

    def __init__(
        self,
        model: AnyModel,
        raw: Image,
        box: Box | None = None,
        mask: PlacedLabels | None = None,
        sample: int | None = None,
        monitor: Monitor = NO_MONITOR,
        raw_state: InputState | None = None,
    ) -> None:
        self._raw_state = raw_state
        self.model = as_affinity_model(model).for_image(raw, sample, monitor)
        self.raw, self.sample, self._mask = raw, sample, mask
        self.box = box or raw.box
        self.whole = self.model.get_predictor(raw, monitor)
        self.settings, self.offsets, self.outputs = self.whole.settings, self.whole.offsets, self.whole.outputs
        self.image = raw if (self.box, sample) == (raw.box, None) else cropped(raw, self.box, sample)
        self.plan = BlockPlan(self.image.shape, self.image.samples)

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_worker, (self.model, self.raw, self.box, self._mask and self._mask.labels, self.sample)

    @cached_property
    def key(self) -> str:
        """A hash that changes with the input, the model and the settings."""
        inputs = [state.key for state in self._input_states]
        return key_of(_METHOD, self.model.identity, inputs, self.box, self.sample, self.plan.block)

    def confirmation(self) -> Callable[[], None]:
        """A function that raises once the input is no longer as it is now, or was when the `key` was made."""
        states = self._input_states

        def confirm() -> None:
            for state in states:
                state.confirm()

        return confirm

    @cached_property
    def blocks(self) -> list[Block]:
        return self.blocks_of(self.plan)

    def blocks_of(self, plan: BlockPlan) -> list[Block]:
        """The blocks of `plan`, without those for which the mask has no files."""
        if self._mask is None:
            return list(plan)
        back = [-n for n in self.box.start]
        parts = self._mask.occupied()
        if self.sample is not None:
            parts = [(range(1), box) for samples, box in parts if self.sample in samples]
        return plan.meeting([(samples, box.shift(back)) for samples, box in parts])

    def report_differences(self, monitor: Monitor) -> None:
        """Give a notice for each way in which the image is unlike those that the model has learned from."""
        samples = range(self.raw.samples) if self.sample is None else [self.sample]
        for warning in self.whole.domain_shift(samples):
            monitor.notice(warning)

    def is_masked_out(self, block: Block) -> bool:
        return self._mask is not None and not self._mask.covers(*self._in_raw(block.box, block.sample)).any()

    def is_blank(self, block: Block) -> bool:
        """Whether the raw is all 0, as where nothing was imaged; or has any one value here and far around."""
        if not self.model.skips_blank_blocks:
            return False
        box, sample = self._in_raw(block.box, block.sample)
        ndim = len(box.shape)
        # A few voxels settle it for most blocks.
        probe = Box.at(box.centre, _PROBE[-ndim:]) & box
        if varies(self.raw.read(probe, sample)):
            return False
        values = self.raw.read(box, sample)
        if varies(values):
            return False
        return not values.any() or not varies(self.raw.read(box.grow(_BLANK_MARGIN[-ndim:]) & self.raw.box, sample))

    def predict(self, box: Box, sample: int, outputs: Collection[str] = WATERSHED_INPUTS) -> Prediction:
        prediction = replace(self.whole.predict(*self._in_raw(box, sample), outputs), box=box)
        if self._mask is None:
            return prediction
        inside = self._mask.covers(*self._in_raw(box, sample))
        np.multiply(prediction.values, inside, out=prediction.values)
        return replace(prediction, valid=prediction.valid & inside)

    def predict_all(self, box: Box, sample: int, dtype: DTypeLike) -> np.ndarray:
        if self._mask is None:
            return self.whole.predict_all(*self._in_raw(box, sample), dtype)
        return super().predict_all(box, sample, dtype)

    @cached_property
    def _input_states(self) -> list[InputState]:
        raw = self._raw_state or InputState(self.raw)
        return [raw, InputState(self._mask.labels)] if self._mask else [raw]

    def _in_raw(self, box: Box, sample: int) -> tuple[Box, int]:
        return box.shift(self.box.start), sample + (self.sample or 0)


def _on_worker(model: AnyModel, raw: Image, box: Box, mask: Labels | None, sample: int | None) -> Region:
    return Region(model, raw, box, PlacedLabels(mask, raw) if mask else None, sample)
