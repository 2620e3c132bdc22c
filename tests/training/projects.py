"""Projects that are pretrained, and projects in which classes are marked."""

import numpy as np
from training.builders import QUICK, discs, pair_of

from affseg.annotation.painting import create_painting
from affseg.annotation.voxel_classes import ClassLabels
from affseg.pipelines.datatypes import TrainingData
from affseg.pipelines.pretrain import pretrain
from affseg.pipelines.project import record_data
from affseg.progress import NO_MONITOR, Monitor, ignore
from affseg.settings.choices import parse_choices
from affseg.store.project import Project
from affseg.training.control import TrainingControl
from affseg.training.events import Budget


def pretrained(folder, raws, choices=None, *, steps=2, report=ignore):
    choices = parse_choices(QUICK | (choices or {}))
    return pretrain(Project(folder), raws, choices, Budget(steps=steps), "cpu", TrainingControl(), Monitor(report))


def two_kinds():
    """Raw and labels of discs; and for each pixel 0 on the ground, 1 in a plain disc, 2 in a striped one."""
    raw, labels = discs()
    kinds = np.where(labels > 0, 1 + (labels % 3 == 0), 0)
    return raw - 0.7 * (kinds == 2) * (np.arange(256) % 6 < 2), labels, kinds


def painted_project(folder, start):
    (project := Project(folder)).update()
    painting = create_painting(project.annotations / "image.zarr", start.raw, start, NO_MONITOR)
    record_data(project, TrainingData([painting.pair]), NO_MONITOR)
    return painting, ClassLabels(project)


def marked_project(folder):
    """The painting and the classes of `two_kinds`: the ground has long strokes, and the discs a click each."""
    raw, labels, kinds = two_kinds()
    painting, classes = painted_project(folder, pair_of(raw, labels))
    ground, *_ = map(classes.add, ("ground", "plain", "striped"))
    marks = classes.marks_on(painting.pair)
    marks.strokes[1::32, :] = ground
    centres = [(y, x) for y in range(16, 256, 32) for x in range(16, 256, 32)]
    marks.set_clicks((int(kinds[centre]) + 1, 0, centre) for centre in centres)
    classes.flush()
    return painting, classes
