"""The verdict on a model: what its scores and a check on its training objects say, and what to do next."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from affseg.annotation.survey import SPOT, BlockKey
from affseg.geometry import Box, with_z
from affseg.inference.own_model import NetworkPredictor
from affseg.inference.segment import fragments_of, graph_of, lift_to_3d, object_lut, settings_for_box
from affseg.network.model import Model
from affseg.ops.certainty import certainty_threshold
from affseg.ops.codes import UNFINISHED, UNPAINTED
from affseg.ops.dots import DotScores
from affseg.ops.fragments import insideness, peaks_of, renumber
from affseg.ops.metrics import Scores
from affseg.progress import Monitor
from affseg.settings.defaults import DataFacts
from affseg.settings.schema import Settings
from affseg.training.dot_training_set import MIN_DOTS, DotValidation
from affseg.training.sampler import Sampler

#: Boxes are looked at until they hold this many labelled objects or voxels.
_ENOUGH_OBJECTS, _MAX_VOXELS = 40, 300_000
_DRAWS = 24
#: With fewer objects than this, a better model or setting wins only by chance.
MIN_TO_COMPARE = 12
_MIN_TO_ASSESS = 5
_LEVEL_AFTER = 3
#: Before this step a network may well find nothing, or nonsense.
_SETTLED_STEP = 200
#: Found objects are unlike the labelled ones beyond these factors, either way.
_MAX_SIZE_FACTOR, _MAX_COUNT_FACTOR = 2.5, 1.6
#: A network that has a lower F1 than this on the dots that it learns from has not understood them.
_MIN_LEARNED_F1 = 0.6

NOTHING_HELD_BACK = "No score: nothing is held back, because the held-back share is 0."
TOO_FEW = "No score yet: that takes about 20 objects that you have outlined yourself, well spread."
ALL_LEARNED = "No score: all your objects are learned from. Judge by eye, or paint on further pictures or planes."


class Trend(Enum):
    UNCLEAR = auto()
    RISING = auto()
    FALLING = auto()
    LEVEL = auto()


@dataclass(frozen=True)
class ObjectComparison:
    """How the found objects compare with those that the network learns from, in a few boxes around those."""

    labelled: int
    #: The found objects that lie mostly on labelled voxels, of objects or of background.
    found_on_labels: int
    #: The median size of all found objects over that of the labelled ones; None if none was found.
    size_ratio: float | None


def trend_of(metrics: Sequence[float], noise: float, stale: int) -> Trend:
    """The trend of the metric, of which higher is better, since the last edit. A change within `noise` is none.

    `stale` counts the validations since the last that was an improvement.
    """
    if len(metrics) > 1 and metrics[-1] < max(metrics) - 2 * noise:
        return Trend.FALLING
    if len(metrics) > 1 and metrics[-1] > max(metrics[:-1]) + noise:
        return Trend.RISING
    return Trend.LEVEL if stale >= _LEVEL_AFTER else Trend.UNCLEAR


def advice(scores: Scores, trend: Trend, step: int, *, is_complete: bool, on_planes: bool) -> str:
    """What to do next. `is_complete` says if the labels show extra objects, and `on_planes` if they are sections."""
    if scores.objects < _MIN_TO_ASSESS:
        return "Too few labels to tell how good it is. Paint more objects, in new places."
    if not scores.found and step > _SETTLED_STEP:
        return f"It finds nothing. {_likely_reason(scores)}"
    sentences = []
    if scores.objects < MIN_TO_COMPARE:
        sentences.append("That is only a rough idea.")
    elif trend is Trend.RISING:
        sentences.append("Still improving.")
    elif trend is Trend.FALLING:
        sentences.append("The score has fallen, so an earlier model is kept.")
    elif trend is Trend.LEVEL and (scores.missed or scores.extra):
        sentences.append("It has levelled off: label more, where it is wrong.")
    elif trend is Trend.LEVEL:
        sentences.append("It finds all held-back objects.")
    if not is_complete:
        sentences.append("Extra objects are not counted: look for them.")
    if on_planes:
        sentences.append("This scores single planes, not the volume.")
    return " ".join(sentences)


def warning(comparison: ObjectComparison, step: int) -> str:
    """A sentence if the found objects are unlike the labelled ones in number or size, and otherwise empty."""
    labelled, found, ratio = comparison.labelled, comparison.found_on_labels, comparison.size_ratio
    if step <= _SETTLED_STEP or labelled < _MIN_TO_ASSESS:
        return ""
    if not labelled / _MAX_COUNT_FACTOR <= found <= labelled * _MAX_COUNT_FACTOR:
        return f"Do not trust the count: where you labelled {labelled} objects, it finds {found}."
    if ratio and ratio < 1 / _MAX_SIZE_FACTOR:
        return "Do not trust the count: most objects found are far smaller than yours. Mark specks as background."
    if ratio and ratio > _MAX_SIZE_FACTOR:
        return "Do not trust the count: most objects found are far larger than yours. Paint some that touch."
    return ""


def on_dots(result: DotValidation, trend: Trend, step: int) -> str:
    """The verdict on the density: its score on the held-back dots, and what to do next."""
    held, learned = result.held_back, result.learned
    sentences = []
    if held.dots >= _MIN_TO_ASSESS:
        sentences.append(f"Held-back dots: {_describe_dots(held)}.")
    elif held.dots + learned.dots < 2 * MIN_DOTS:
        sentences.append(f"No score yet. Set about {2 * MIN_DOTS} dots, in a few boxes that lie well apart.")
    else:
        sentences.append("No score: too few of your dots are held back. Judge by eye, or dot further boxes.")
    if step > _SETTLED_STEP and learned.dots >= _MIN_TO_ASSESS and learned.f1 < _MIN_LEARNED_F1:
        sentences.append(
            f"Do not trust the count: even of the dots that it learns from, it has {_describe_dots(learned)}. "
            "Check that every object in a box has one dot, at its centre."
        )
    elif _MIN_TO_ASSESS <= held.dots < MIN_TO_COMPARE:
        sentences.append("That is only a rough idea.")
    elif trend is Trend.RISING:
        sentences.append("Still improving.")
    elif trend is Trend.FALLING:
        sentences.append("The score has fallen, so an earlier model is kept.")
    elif trend is Trend.LEVEL and (held.missed or held.extra):
        sentences.append("It has levelled off: dot another box, where it is wrong.")
    return " ".join(sentences)


def _describe_dots(scores: DotScores) -> str:
    return f"{scores.found} of {scores.dots} found, {scores.extra} extra"


def _likely_reason(scores: Scores) -> str:
    if scores.merged > scores.objects / 2:
        return "Objects run together: label some that touch, each with its own id, and mark some background."
    if scores.split > scores.objects / 2:
        return "Objects fall into pieces: move the slider to 'merge more', or give the network more depth."
    return "Check that the labels lie on the objects, and that the right channel is chosen."


@dataclass(frozen=True)
class _Probe:
    """A box with its labelled objects, numbered from 1, and the mask of its labelled voxels."""

    place: BlockKey
    objects: np.ndarray
    is_known: np.ndarray


class SelfCheck:
    """A model's prediction in a few boxes around labelled objects, which needs no validation data.

    The boxes stay the same while the labels do.
    """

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
