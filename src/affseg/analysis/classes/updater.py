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
from affseg.inference import result_io
from affseg.network.tensor_files import read_tensors, write_tensors
from affseg.progress import Monitor
from affseg.store.atomic import remove, write_bytes
from affseg.store.image import Image
from affseg.store.records import NewerFormat

_CACHE, _CACHE_VERSION = "object-features.safetensors", 1


@dataclass(frozen=True)
class _Described:
    """The features of the objects that a `table` makes of fragments, and whose voxels by id are `sizes`."""

    features: ObjectFeatures
    table: np.ndarray
    sizes: np.ndarray

    def save(self, path: Path, fingerprint: str) -> None:
        numbers = {"samples": self.features.samples, "ids": self.features.ids, "table": self.table, "sizes": self.sizes}
        tensors = {name: torch.from_numpy(values.astype(np.int64)) for name, values in numbers.items()}
        write_tensors(path, tensors | {"values": torch.from_numpy(self.features.values)}, _stamp(fingerprint))

    @classmethod
    def load(cls, path: Path, fingerprint: str) -> _Described:
        """Of no object if the file is missing, damaged or of another network: it is only a cache."""
        with contextlib.suppress(InputError, OSError, KeyError):
            tensors, stamp = read_tensors(path)
            samples, ids, values, table, sizes = (
                tensors[name].numpy() for name in ("samples", "ids", "values", "table", "sizes")
            )
            is_whole = len(samples) == len(values) == len(ids) and np.array_equal(np.sort(ids), np.flatnonzero(sizes))
            if stamp == _stamp(fingerprint) and is_whole:
                return cls(ObjectFeatures(samples, ids.astype(np.uint64), values), table, sizes)
        return cls(ObjectFeatures.join([]), np.empty(0), np.empty(0))


class ClassUpdater:
    """For one stored result and one network. An object is looked at once, and again only if it is corrected."""

    def __init__(
        self, files: ClassFiles, result: Path, raw: Image, lessons: ClassExamples, device: torch.device
    ) -> None:
        self.result, self.network, self.device, self._files = result, lessons.network, device, files
        if not self.network and not (lessons.clicks and files.encoder.exists()):
            if not (result / result_io.MODEL).exists():
                raise InputError("These objects were not made by a network of this project. Choose another network.")
            write_bytes(files.encoder, (result / result_io.MODEL).read_bytes())
        self._extractor: Extractor = open_extractor(files, self.network, device)
        self._described = _Described.load(result / _CACHE, self._extractor.fingerprint)
        self._raw = self._extractor.prepare(raw)
        self._corrected: Corrected | None = None
        self._population: Population | None = None
        #: The object under each click, in `_corrected`.
        self._clicked: dict[Click, int] = {}
        self._examples = _earlier_examples(files.classifier, self._extractor.fingerprint)

    def classify(self, corrected: Corrected, lessons: ClassExamples, image: str, monitor: Monitor) -> Classified:
        """Learn from the clicks, of which those on `image` lie on the objects `corrected`, and save the classifier."""
        if corrected is not self._corrected:
            self._look_at(corrected, monitor)
        features = self._described.features
        # Those of an image with another number of channels cannot be compared with these.
        self._examples = {click: row for click, row in self._examples.items() if row.shape == features.values.shape[1:]}
        marked = {}
        for click in (click for click in lessons.clicks if click.image == image):
            if click not in self._clicked:
                self._clicked[click] = click.object_in(corrected)
            self._examples.pop(click, None)
            if (row := features.row_of(click.sample, self._clicked[click])) is not None:
                self._examples[click], marked[self._clicked[click]] = features.values[row], click.name
        numbers, confidence = np.full(corrected.unused_id, -1), np.full(corrected.unused_id, np.nan)
        held_back = right = 0
        fingerprint, frame = self._extractor.fingerprint, corrected.segmentation.image.frame
        if self._population and (
            taught := fit_classifier(lessons, self._examples, self._population, fingerprint, frame)
        ):
            classifier, fit = taught
            classifier.save(self._files.classifier)
            chosen, confidence[features.ids] = classifier.classify(features)
            numbers[features.ids] = np.array([lessons.names.index(name) for name in classifier.info.names])[chosen]
            held_back, right = fit.held_back, fit.right
        elif len({click.name for click in lessons.clicks}) < 2:
            remove(self._files.classifier)
        for label, name in marked.items():
            numbers[label], confidence[label] = lessons.names.index(name), 1
        return Classified(
            corrected, lessons.names, features.samples, features.ids, numbers, confidence, held_back, right
        )

    def _look_at(self, corrected: Corrected, monitor: Monitor) -> None:
        before, raw = self._described, self._raw
        if not len(before.features.ids):
            self._described = _Described(
                describe_objects(self._extractor, raw, corrected.objects, monitor), corrected.lut, corrected.sizes
            )
            self._described.save(self.result / _CACHE, self._extractor.fingerprint)
        elif len(changed := _changed_objects(before, corrected)):
            fragments, origin = np.flatnonzero(np.isin(corrected.lut, changed)), corrected.segmentation.box.start
            columns = (column[fragments].tolist() for column in (corrected.lut, *corrected.fragment_boxes))
            parts = [(label, s, Box(start, stop).shift(origin)) for label, s, start, stop in zip(*columns, strict=True)]
            fresh = describe_objects(self._extractor, raw, corrected.objects, monitor, parts)
            features = ObjectFeatures.join([before.features.where(~np.isin(before.features.ids, changed)), fresh])
            self._described = _Described(features, corrected.lut, corrected.sizes)
        self._population = self._described.features.population(raw.image.channels) if corrected.count else None
        self._corrected, self._clicked = corrected, {}


def _earlier_examples(path: Path, fingerprint: str) -> dict[Click, np.ndarray]:
    """None if the classifier is missing, damaged or of another network: it is then taught again from the clicks."""
    try:
        earlier = Classifier.load(path)
    except NewerFormat:
        raise
    except (InputError, OSError):
        return {}
    return (
        dict(zip(earlier.info.clicks, earlier.examples, strict=True)) if earlier.info.fingerprint == fingerprint else {}
    )


def _changed_objects(before: _Described, corrected: Corrected) -> np.ndarray:
    """The ids, of then or of now, of the objects that have other fragments or another size."""
    tables, sizes = _side_by_side(before.table, corrected.lut), _side_by_side(before.sizes, corrected.sizes)
    return np.setdiff1d(np.append(tables[:, np.not_equal(*tables)], np.flatnonzero(np.not_equal(*sizes))), [0])


def _side_by_side(*rows: np.ndarray) -> np.ndarray:
    return np.stack([np.pad(row.astype(np.int64), (0, max(map(len, rows)) - len(row))) for row in rows])


def _stamp(fingerprint: str) -> dict[str, object]:
    return {"format_version": _CACHE_VERSION, "fingerprint": fingerprint}
