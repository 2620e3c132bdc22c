"""Predicting the class of each voxel for the window."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from affseg.errors import InputError
from affseg.geometry import Box
from affseg.progress import Event, Monitor
from affseg.session.preview import View
from affseg.session.session import Session, Tasks
from affseg.store.image import Image

if TYPE_CHECKING:
    from affseg.network.model import Model

JOB = "voxel classes"
_MAX_VOXELS = 2**29
_BLOCK = (16, 512, 512)


@dataclass(frozen=True)
class ClassesPredicted(Event):
    """`numbers` is uint8 (samples, *box.shape) from `first_sample` on, and `names` says what they stand for."""

    image: Image
    first_sample: int
    box: Box
    numbers: np.ndarray
    names: Mapping[int, str]


def predict_classes(session: Session, target: View | Image) -> None:
    """Start a job. Of a view, a model that knows no classes yet is waited for without complaint."""
    own = dict(session.classes.names)

    def work(tasks: Tasks, monitor: Monitor) -> None:
        from affseg.network.model import Model

        model = session.current_model()
        if not (isinstance(model, Model) and model.info.classes):
            if isinstance(target, View):
                return
            raise InputError("The model knows no classes yet. Mark at least two, and press Train.")
        if isinstance(target, View):
            view = target.bounded(640 if model.settings.ndim == 2 else 256, planes=8)
            monitor.report(_predicted(model, view.image, range(view.sample, view.sample + 1), view.box, own, monitor))
        elif target.samples * target.box.size > _MAX_VOXELS:
            raise InputError("This image's classes would not fit in memory. 'affseg predict' writes them to a file.")
        else:
            monitor.report(_predicted(model, target, range(target.samples), target.box, own, monitor))

    session.start_job(JOB, work)


def _predicted(
    model: Model, image: Image, samples: range, box: Box, own: Mapping[int, str], monitor: Monitor
) -> ClassesPredicted:
    from affseg.inference.models import predictor_for

    # A class has the number, and so the colour, of the project's class of that name.
    known, spare = {name: number for number, name in own.items()}, (n for n in range(1, 512) if n not in own)
    names = {known.get(name) or next(spare): name for name in model.info.classes}
    predictor, numbers = predictor_for(model, image, monitor.quiet()), np.zeros((len(samples), *box.shape), np.uint8)
    parts = [(sample, part) for sample in samples for part in box.split(_BLOCK[-len(box.shape) :])]
    for done, (sample, part) in enumerate(parts, 1):
        prediction = predictor.predict(part, sample, outputs=["classes"])
        likeliest = np.array(list(names))[prediction["classes"].argmax(0)]
        numbers[sample - samples.start][part.within(box)] = likeliest * prediction.valid
        monitor.progress("Predicting classes", done, len(parts))
    return ClassesPredicted(image, samples.start, box, numbers, names)
