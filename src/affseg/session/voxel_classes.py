"""Predicting the class of each voxel for the window."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from affseg.geometry import Box
from affseg.pipelines.datatypes import View
from affseg.progress import Event, Monitor
from affseg.session.session import Session, Tasks
from affseg.store.image import Image

JOB = "voxel classes"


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
        if classes := tasks.predict_classes(session.current_model(), target, own, monitor):
            monitor.report(ClassesPredicted(**vars(classes)))

    session.start_job(JOB, work)
