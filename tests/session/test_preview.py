import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from affseg.geometry import Box
from affseg.inference import view
from affseg.inference.own_model import OwnModel, predictor_for
from affseg.network.model import load_model
from affseg.pipelines.datatypes import View
from affseg.progress import NO_MONITOR
from affseg.session.jobs import Job, JobQueue
from affseg.session.model import ModelSource
from affseg.session.preview import Previewed, PreviewWorker
from affseg.store.opening import as_image

from helpers import cells


@pytest.fixture
def predictor(trained):
    return predictor_for(
        load_model(trained / "best.safetensors", torch.device("cpu")), as_image(cells().raw), NO_MONITOR
    )


def test_objects_keep_their_ids_when_the_view_moves_and_no_two_share_one(predictor):
    old = view.segment_box(predictor, Box((0, 0), (150, 150)), 0)
    old = replace(old, lut=old.lut * np.uint32(3))
    moved = view.segment_box(predictor, Box((40, 40), (192, 192)), 0)
    new = view.with_stable_ids(moved, old)
    assert (new.objects.read()[:110, :110] == old.objects.read()[40:, 40:]).mean() > 0.85
    assert new.count == moved.count


@pytest.mark.parametrize(("shape", "while_training"), [((520, 696), (520, 696)), ((100, 4200), (100, 640))])
def test_a_picture_is_outlined_to_its_edges_at_the_latest_when_training_stops(trained, shape, while_training):
    model, image = load_model(trained, torch.device("cpu")), as_image(np.zeros(shape, np.uint8))
    preview, jobs, shapes = PreviewWorker(), JobQueue(), []
    preview.source = ModelSource(OwnModel(model), device="cpu")
    preview.may_step = threading.Event()
    preview.look_at(View(image, 0, image.box))
    job = Job(jobs, "preview")
    job.on(Previewed, lambda event: shapes.append(event.segmentation.box.shape))
    job.start(preview.run)
    deadline = time.monotonic() + 60
    while shape not in shapes and time.monotonic() < deadline:
        jobs.poll()
        preview.may_step = None if shapes else preview.may_step
        time.sleep(0.01)
    jobs.close()
    assert (shapes[0], shapes[-1]) == (while_training, shape)
