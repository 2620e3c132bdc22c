"""Keeping the classes of a result's objects up to date with the user's clicks and corrections. This loads torch."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from affseg.analysis.classes.classifier import Classifier, fit_classifier, open_extractor
from affseg.analysis.classes.examples import ClassExamples, ClassFiles, Classified, Click
from affseg.analysis.classes.features import Extractor, ObjectFeatures, describe_objects
from affseg.analysis.classes.last_layer import Population
from affseg.analysis.correcting.corrected import Corrected
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.inference.result import MODEL
from affseg.network.tensor_files import read_tensors, write_tensors
from affseg.progress import Monitor
from affseg.store.atomic import remove, write_bytes
from affseg.store.image import Image
from affseg.store.records import NewerFormat

_CACHE, _CACHE_VERSION = "object-features.safetensors", 1
_CACHED = ("samples", "ids", "values", "table", "sizes")


@dataclass(frozen=True)
class _FeatureCache:
    """The features of the objects that `lut` makes of the fragments, whose voxel counts by id are `sizes`."""

    features: ObjectFeatures
    lut: np.ndarray
    sizes: np.ndarray

    def save(self, path: Path, fingerprint: str) -> None:
        numbers = {"samples": self.features.samples, "ids": self.features.ids, "table": self.lut, "sizes": self.sizes}
        tensors = {name: torch.from_numpy(values.astype(np.int64)) for name, values in numbers.items()}
        write_tensors(path, tensors | {"values": torch.from_numpy(self.features.values)}, _stamp(fingerprint))

    @classmethod
    def load(cls, path: Path, fingerprint: str) -> _FeatureCache:
        """Read the cache. It is empty if the file is missing, damaged or from another network."""
        with contextlib.suppress(InputError, OSError, KeyError):
            tensors, stamp = read_tensors(path)
            samples, ids, values, lut, sizes = (tensors[name].numpy() for name in _CACHED)
            is_whole = len(samples) == len(values) == len(ids) and np.array_equal(np.sort(ids), np.flatnonzero(sizes))
            if stamp == _stamp(fingerprint) and is_whole:
                return cls(ObjectFeatures(samples, ids.astype(np.uint64), values), lut, sizes)
        return cls(ObjectFeatures.join([]), np.empty(0), np.empty(0))


class ClassUpdater:
    """Classifies the objects of one saved result. Features are computed once, and again only after a correction."""

    def __init__(
        self, files: ClassFiles, result: Path, raw: Image, examples: ClassExamples, device: torch.device
    ) -> None:
        self.result, self.network, self.device = result, examples.network, device
        self._files = files
        if not self.network and not (examples.clicks and files.encoder.exists()):
            if not (result / MODEL).exists():
                raise InputError("These objects were not made by a network of this project. Choose another network.")
            write_bytes(files.encoder, (result / MODEL).read_bytes())
        self._extractor: Extractor = open_extractor(files, self.network, device)
        self._fingerprint = self._extractor.fingerprint
        self._cache = _FeatureCache.load(result / _CACHE, self._fingerprint)
        self._raw = self._extractor.prepare(raw)
        self._corrected: Corrected | None = None
        self._population: Population | None = None
        #: The object under each click, in `_corrected`.
        self._clicked: dict[Click, int] = {}
        self._features_of = _saved_example_features(files.classifier, self._fingerprint)

    def classify(self, corrected: Corrected, examples: ClassExamples, image: str, monitor: Monitor) -> Classified:
        """Learn from the clicks, of which those on `image` lie on the objects `corrected`, and save the classifier."""
        if corrected is not self._corrected:
            self._update_features(corrected, monitor)
        features = self._cache.features
        # Features from an image with another number of channels cannot be compared with these.
        known = {click: row for click, row in self._features_of.items() if row.shape == features.values.shape[1:]}
        marked = {}
        for click in (click for click in examples.clicks if click.image == image):
            if click not in self._clicked:
                self._clicked[click] = click.object_in(corrected)
            known.pop(click, None)
            if (row := features.row_of(click.sample, self._clicked[click])) is not None:
                known[click] = features.values[row]
                marked[self._clicked[click]] = click.name
        self._features_of = known
        numbers, confidence = np.full(corrected.unused_id, -1), np.full(corrected.unused_id, np.nan)
        held_back = right = 0
        frame = corrected.segmentation.image.frame
        if trained := self._population and fit_classifier(examples, known, self._population, self._fingerprint, frame):
            classifier, fit = trained
            classifier.save(self._files.classifier)
            chosen, confidence[features.ids] = classifier.classify(features)
            numbers[features.ids] = np.array([examples.names.index(name) for name in classifier.info.names])[chosen]
            held_back, right = fit.held_back, fit.right
        elif len({click.name for click in examples.clicks}) < 2:
            remove(self._files.classifier)
        for label, name in marked.items():
            numbers[label], confidence[label] = examples.names.index(name), 1
        return Classified(
            corrected, examples.names, features.samples, features.ids, numbers, confidence, held_back, right
        )

    def _update_features(self, corrected: Corrected, monitor: Monitor) -> None:
        cached = self._cache.features
        if not len(cached.ids):
            features = describe_objects(self._extractor, self._raw, corrected.objects, monitor)
            self._cache = _FeatureCache(features, corrected.lut, corrected.sizes)
            self._cache.save(self.result / _CACHE, self._fingerprint)
        elif len(changed := _changed_objects(self._cache, corrected)):
            fragments = np.flatnonzero(np.isin(corrected.lut, changed))
            rows = zip(
                *(column[fragments].tolist() for column in (corrected.lut, *corrected.fragment_boxes)), strict=True
            )
            origin = corrected.segmentation.box.start
            parts = [(label, sample, Box(start, stop).shift(origin)) for label, sample, start, stop in rows]
            fresh = describe_objects(self._extractor, self._raw, corrected.objects, monitor, parts)
            features = ObjectFeatures.join([cached.where(~np.isin(cached.ids, changed)), fresh])
            self._cache = _FeatureCache(features, corrected.lut, corrected.sizes)
        self._population = self._cache.features.population(self._raw.image.channels) if corrected.count else None
        self._corrected, self._clicked = corrected, {}


def _saved_example_features(path: Path, fingerprint: str) -> dict[Click, np.ndarray]:
    """The features of the saved classifier's clicks; empty if it is missing, damaged or from another network."""
    try:
        earlier = Classifier.load(path)
    except NewerFormat:
        raise
    except (InputError, OSError):
        return {}
    if earlier.info.fingerprint != fingerprint:
        return {}
    return dict(zip(earlier.info.clicks, earlier.examples, strict=True))


def _changed_objects(before: _FeatureCache, corrected: Corrected) -> np.ndarray:
    """The ids, old or new, of the objects that have other fragments or another size."""
    luts, sizes = _stack_padded(before.lut, corrected.lut), _stack_padded(before.sizes, corrected.sizes)
    return np.setdiff1d(np.append(luts[:, np.not_equal(*luts)], np.flatnonzero(np.not_equal(*sizes))), [0])


def _stack_padded(*rows: np.ndarray) -> np.ndarray:
    return np.stack([np.pad(row.astype(np.int64), (0, max(map(len, rows)) - len(row))) for row in rows])


def _stamp(fingerprint: str) -> dict[str, object]:
    return {"format_version": _CACHE_VERSION, "fingerprint": fingerprint}
