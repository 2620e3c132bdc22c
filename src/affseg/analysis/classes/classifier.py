"""The object classifier: trained on clicks, saved in the project, and run on other images. This loads torch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from affseg.analysis.classes.examples import SUGGESTED_NETWORKS, ClassExamples, ClassFiles, Click
from affseg.analysis.classes.extractors import EncoderMeans, PictureEmbeddings
from affseg.analysis.classes.features import Extractor, ObjectFeatures, describe_objects
from affseg.analysis.classes.last_layer import Fit, LastLayer, Population, fit_last_layer
from affseg.errors import InputError
from affseg.geometry import Frame
from affseg.network.backbones import Backbone
from affseg.network.devices import CPU
from affseg.network.model import load_model
from affseg.network.tensor_files import read_tensors, write_tensors
from affseg.progress import Monitor
from affseg.store.image import Image, Labels
from affseg.store.project import Project, is_project
from affseg.store.records import Record, damaged, parse_record

_REMEDY = "Open the project in the window, which teaches the classes again from your clicks."
#: Voxel sizes that differ by a larger factor make objects look different.
_MAX_SCALE_RATIO = 1.2


class ClassifierInfo(Record):
    format_version: int = 1
    #: The classes that had examples, in the order of the layer's outputs.
    names: tuple[str, ...]
    network: str | None
    fingerprint: str
    voxel_size: tuple[float, ...]
    unit: str | None
    clicks: tuple[Click, ...]


@dataclass(frozen=True)
class Classifier:
    """A trained layer. `examples` holds the features of `info.clicks`, so they count while another image is open."""

    info: ClassifierInfo
    layer: LastLayer
    examples: np.ndarray

    def classify(self, features: ObjectFeatures) -> tuple[np.ndarray, np.ndarray]:
        """For each object, the index of its class in `info.names`, and the probability that it is right."""
        if not len(features.ids):
            return np.empty(0, int), np.empty(0)
        if features.values.shape[1] != len(self.layer.weights):
            raise InputError("The classes were taught on images with other channels. Choose the same channels.")
        chances = self.layer.chances(features.values)
        return chances.argmax(1), chances.max(1)

    def save(self, path: Path) -> None:
        arrays = {"weights": self.layer.weights, "bias": self.layer.bias, "examples": self.examples}
        write_tensors(path, {name: torch.tensor(a) for name, a in arrays.items()}, self.info.model_dump(mode="json"))

    @classmethod
    def load(cls, path: Path) -> Classifier:
        tensors, metadata = read_tensors(path)
        info = parse_record(metadata, path, ClassifierInfo, _REMEDY)
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        classes = len(info.names)
        width = shapes.get("weights", ())[:1]
        if shapes != {"weights": (*width, classes), "bias": (classes,), "examples": (len(info.clicks), *width)}:
            raise damaged(path, "its parts do not fit together", _REMEDY)
        weights, bias, examples = (tensors[name].float().numpy() for name in ("weights", "bias", "examples"))
        return cls(info, LastLayer(weights, bias), examples)


def fit_classifier(
    examples: ClassExamples, clicked: Mapping[Click, np.ndarray], others: Population, fingerprint: str, frame: Frame
) -> tuple[Classifier, Fit] | None:
    """Train on the clicks whose features are in `clicked`; None until two classes have one."""
    clicks = tuple(click for click in examples.clicks if click in clicked)
    names = tuple(name for name in examples.names if any(click.name == name for click in clicks))
    if len(names) < 2:
        return None
    features = np.stack([clicked[click] for click in clicks])
    fit = fit_last_layer(features, np.array([names.index(click.name) for click in clicks]), others)
    info = ClassifierInfo(
        names=names,
        network=examples.network,
        fingerprint=fingerprint,
        voxel_size=frame.voxel_size,
        unit=frame.unit,
        clicks=clicks,
    )
    return Classifier(info, fit.layer, features), fit


def open_extractor(files: ClassFiles, network: str | None, device: torch.device) -> Extractor:
    if network:
        # The name comes from a project's file, which must not be able to have anything else downloaded.
        if network not in SUGGESTED_NETWORKS.values() and not Path(network).is_dir():
            raise InputError(f"The network's folder {network} is not there. Choose it again under Classes of objects.")
        return PictureEmbeddings(Backbone(network, device))
    return EncoderMeans(load_model(files.encoder, device, allow_pretrained=True))


def class_columns(project: Path) -> Callable[[Labels, Image | None, pd.DataFrame, Monitor], dict[str, np.ndarray]]:
    """A function that computes the columns `class` and `class_confidence` with a project's classifier."""
    files = ClassFiles(Project(project)) if is_project(project) else None
    if not (files and files.classifier.exists()):
        raise InputError(
            f"{project} is not a project with classes of objects. Teach them in the window, under Results > Classes."
        )
    classifier = Classifier.load(files.classifier)
    # Measuring has no choice of device, so it takes the one that always works.
    extractor = open_extractor(files, classifier.info.network, CPU)
    if extractor.fingerprint != classifier.info.fingerprint:
        raise InputError(
            f"The network that the classes in {project} were taught with has changed since. "
            "Open Review > Classes in the window once, which teaches them again from the same clicks."
        )

    def columns(labels: Labels, raw: Image | None, table: pd.DataFrame, monitor: Monitor) -> dict[str, np.ndarray]:
        if raw is None:
            raise InputError("Classes are told apart by how the objects look, so give the raw image too (--raw).")
        _warn_of_other_scale(classifier.info, raw, monitor)
        features = describe_objects(extractor, extractor.prepare(raw), labels, monitor)
        numbers, confidence = classifier.classify(features)
        row_of = dict(zip(zip(features.samples.tolist(), features.ids.tolist(), strict=True), itertools.count()))
        # An object that lies outside the raw image has no features, and gets the last entry: no class.
        rows = [row_of.get(key, -1) for key in zip(table["sample"].tolist(), table["id"].tolist(), strict=True)]
        names = np.array([*classifier.info.names, ""], object)
        return {"class": names[np.append(numbers, -1)[rows]], "class_confidence": np.append(confidence, np.nan)[rows]}

    return columns


def _warn_of_other_scale(info: ClassifierInfo, raw: Image, monitor: Monitor) -> None:
    if info.unit and raw.unit:
        trained = Frame(info.voxel_size, (0.0,) * len(info.voxel_size), info.unit).in_unit(raw.unit)
        ratio = raw.voxel_size[-1] / trained.voxel_size[-1]
        if not 1 / _MAX_SCALE_RATIO <= ratio <= _MAX_SCALE_RATIO:
            monitor.notice(
                f"The pixels of {raw.name} are {ratio:.2g} times the size of those that the classes were taught on, "
                "so its classes may be wrong. Click a few examples in an image like it."
            )
