"""Predicting around the training objects, to calibrate and sanity-check a model without validation data."""

from dataclasses import dataclass

import numpy as np

from affseg.annotation.survey import SPOT, BlockKey
from affseg.geometry import Box, with_z
from affseg.inference.own_model import NetworkPredictor
from affseg.inference.segment import fragments_of, graph_of, lift_to_3d, object_lut, settings_for_box
from affseg.network.model import Model
from affseg.ops.certainty import certainty_threshold
from affseg.ops.codes import UNFINISHED, UNPAINTED
from affseg.ops.fragments import insideness, renumber
from affseg.ops.graph import peaks_of
from affseg.progress import Monitor
from affseg.settings.defaults import DataFacts
from affseg.settings.schema import Settings
from affseg.training.sampler import Sampler
from affseg.training.verdict import ObjectComparison

#: Boxes are looked at until they hold this many labelled objects or voxels.
_ENOUGH_OBJECTS, _MAX_VOXELS = 40, 300_000
_DRAWS = 24


@dataclass(frozen=True)
class _Probe:
    """A box with its labelled objects, numbered from 1, and the mask of its labelled voxels."""

    place: BlockKey
    objects: np.ndarray
    is_known: np.ndarray


class SelfCheck:
    """A model's prediction in a few boxes around labelled objects, which are the same while the labels are."""

    def __init__(self, model: Model, sampler: Sampler, facts: DataFacts, monitor: Monitor) -> None:
        self._probes = _choose_probes(sampler, facts)
        self._predictions = []
        for probe in self._probes:
            number, sample, box = probe.place
            prediction = NetworkPredictor(model, sampler.cache.raws[number], monitor.quiet()).predict(box, sample)
            self._predictions.append(lift_to_3d(prediction, model.settings))

    def certainty_threshold(self) -> float | None:
        """The `segment.certainty` that suits the model. None if no finished object was seen."""
        peaks = [
            peaks_of(probe.objects, insideness(prediction.affinities, prediction.offsets, in_plane=True))[1:]
            for probe, prediction in zip(self._probes, self._predictions, strict=True)
        ]
        return certainty_threshold(np.concatenate(peaks)) if peaks else None

    def compare_objects(self, settings: Settings) -> ObjectComparison:
        """How the objects that these `settings` give compare with the labelled ones."""
        labelled: list[float] = []
        found: list[float] = []
        on_labels = 0
        for probe, prediction in zip(self._probes, self._predictions, strict=True):
            fragments = fragments_of(prediction, settings)
            lut = object_lut(graph_of(fragments, prediction), settings_for_box(settings, fragments.shape))
            objects = lut[fragments].ravel()
            sizes, known = np.bincount(objects)[1:], np.bincount(objects, probe.is_known.ravel())[1:]
            found += sizes.tolist()
            on_labels += int(np.count_nonzero(2 * known > sizes))
            labelled += np.bincount(probe.objects.ravel())[1:].tolist()
        size_ratio = float(np.median(found) / np.median(labelled)) if found else None
        return ObjectComparison(len(labelled), on_labels, size_ratio)


def _choose_probes(sampler: Sampler, facts: DataFacts) -> list[_Probe]:
    side = int(np.clip(8 * facts.diameter, 128, 320))
    shape = with_z((side, side), len(facts.shape), 1)
    if len(facts.shape) == 3 and not facts.single_planes:
        shape = (int(np.clip(2 * facts.object_size[0], 4, 32)), side // 2, side // 2)
    rng = np.random.default_rng(0)
    probes: list[_Probe] = []
    for _ in range(_DRAWS):
        number, sample, *corner = sampler.spots.draw(rng)
        whole = sampler.cache.pairs[number].raw.box
        centre = np.add(corner, with_z((SPOT // 2, SPOT // 2), len(corner), 0))
        box = Box.around(centre, shape).moved_into(whole) & whole
        if any(p.place[:2] == (number, sample) and 4 * (p.place[2] & box).size > box.size for p in probes):
            continue
        codes = sampler.cache.read(number, sample, box)[1]
        codes[codes == UNFINISHED] = UNPAINTED
        if (codes > 0).any():
            probes.append(_Probe((number, sample, box), renumber(codes.clip(0)).view(np.int64), codes >= 0))
        if sum(p.objects.max() for p in probes) >= _ENOUGH_OBJECTS or len(probes) * box.size >= _MAX_VOXELS:
            break
    return probes
