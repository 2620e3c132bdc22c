"""The user's classes of objects: their names, and a few clicked examples of each."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import model_validator

from affseg.analysis.correcting.corrected import Corrected
from affseg.errors import InputError
from affseg.geometry import Shape
from affseg.store.atomic import write_bytes
from affseg.store.project import Project
from affseg.store.records import Record, read_record

#: The only networks that are ever downloaded. Any other of these two kinds can be read from a folder.
SUGGESTED_NETWORKS = {"DINOv2": "facebook/dinov2-small", "ResNet-50": "microsoft/resnet-50"}
MAX_CLASSES = 10
_MAX_NAME_LENGTH = 40
_REMEDY = "Restore it from a backup, or delete it, open the project again and teach the classes anew."


class Click(Record):
    """An example of a class. It is a voxel, not an id, so that it outlasts corrections and new segmentations."""

    #: The name of the image's folder among the project's results.
    image: str
    sample: int
    #: In the voxels of the whole image.
    voxel: Shape
    #: The name of the class.
    name: str

    def object_in(self, corrected: Corrected) -> int:
        """The id of the clicked object; 0 if there is none."""
        if len(self.voxel) != corrected.ndim or not 0 <= self.sample < corrected.objects.samples:
            return 0
        return corrected.object_at(self.sample, np.subtract(self.voxel, corrected.segmentation.box.start).tolist())


class ClassExamples(Record):
    format_version: int = 1
    names: tuple[str, ...] = ()
    clicks: tuple[Click, ...] = ()
    #: One of `SUGGESTED_NETWORKS`, the folder of another pretrained network, or None for the project's own encoder.
    network: str | None = None

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = set(self.names)
        if not len(names) == len(self.names) <= MAX_CLASSES or any(click.name not in names for click in self.clicks):
            raise ValueError("its clicks do not fit its classes")
        return self

    def with_class(self, name: str) -> ClassExamples:
        name = " ".join(name.split())
        if not 0 < len(name) <= _MAX_NAME_LENGTH:
            raise InputError(f"Type a name of up to {_MAX_NAME_LENGTH} letters for the class, such as 'dividing'.")
        if name in self.names:
            raise InputError(f"There is a class '{name}' already. Choose another name.")
        if len(self.names) >= MAX_CLASSES:
            raise InputError(f"There can be {MAX_CLASSES} classes at most. Remove one first.")
        return self.model_copy(update={"names": (*self.names, name)})

    def without_class(self, name: str) -> ClassExamples:
        names = tuple(other for other in self.names if other != name)
        return self.model_copy(update={"names": names, "clicks": tuple(c for c in self.clicks if c.name != name)})

    def with_click(self, click: Click, on_same_object: Collection[Click]) -> ClassExamples:
        """A click on an example moves it to another class, or if the class is the same, takes it back."""
        others = tuple(other for other in self.clicks if other not in on_same_object)
        is_repeated = any(other.name == click.name for other in on_same_object)
        return self.model_copy(update={"clicks": others if is_repeated else (*others, click)})


@dataclass(frozen=True, eq=False)
class Classified:
    """The predicted classes of the objects of `corrected`, which have the `ids` and lie in the `samples`."""

    corrected: Corrected
    names: tuple[str, ...]
    samples: np.ndarray
    ids: np.ndarray
    #: By object id: the index of its class in `names`, or -1; and the chance that this is right, or NaN.
    numbers: np.ndarray
    confidence: np.ndarray
    #: Cross-validation: how many examples were held out, and how many of those were classified rightly.
    held_back: int
    right: int

    def count(self, name: str) -> int:
        return int(np.count_nonzero(self.numbers == self.names.index(name))) if name in self.names else 0

    def columns(self) -> dict[str, np.ndarray]:
        """The class columns for the table of measurements."""
        names = np.array([*self.names, ""], object)[self.numbers[self.ids]]
        return {"sample": self.samples, "id": self.ids, "class": names, "class_confidence": self.confidence[self.ids]}


class ClassFiles:
    """The files in which a project stores its classes of objects."""

    def __init__(self, project: Project) -> None:
        self.folder = project.review / "classes"
        self.classifier = self.folder / "classifier.safetensors"
        #: A copy of the project's network, which further training would change.
        self.encoder = self.folder / "encoder.safetensors"
        self._clicks = self.folder / "clicks.json"

    def read_examples(self) -> ClassExamples:
        return read_record(self._clicks, ClassExamples, _REMEDY) if self._clicks.exists() else ClassExamples()

    def write_examples(self, examples: ClassExamples) -> None:
        write_bytes(self._clicks, examples.model_dump_json(indent=1).encode())
