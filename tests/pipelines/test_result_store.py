import os
import shutil

import numpy as np

import affseg
from affseg.pipelines.inputs import RunOptions
from affseg.pipelines.result_store import MAX_RESULTS, prune
from affseg.session.session import Session
from affseg.store import unfinished
from affseg.store.project import CORRECTIONS


def test_only_old_results_without_corrections_and_superseded_interruptions_are_deleted(tmp_path):
    oldest_first = [
        "corrected",
        "on-screen",
        "old",
        "abandoned",
        "interrupted",
        *(f"new{n}" for n in range(MAX_RESULTS)),
    ]
    for time, name in enumerate(oldest_first):
        (folder := tmp_path / f"segmentation-{name}").mkdir()
        if name in ("abandoned", "interrupted"):
            unfinished.mark(folder, name)
        else:
            (folder / "segmentation.json").touch()
        if name == "corrected":
            (folder / CORRECTIONS).mkdir()
        os.utime(folder, (1e9 + 10 * time,) * 2)
    prune(tmp_path, tmp_path / "segmentation-on-screen")
    left = {folder.name.removeprefix("segmentation-") for folder in tmp_path.iterdir()}
    assert set(oldest_first) - left == {"old", "abandoned"}


def test_it_is_the_new_result_that_is_saved_even_if_all_its_events_come_at_once(trained, tmp_path):
    session = Session(shutil.copytree(trained, tmp_path / "project"))

    def finish(job):
        for thread in job.threads:
            thread.join()
        session.poll()

    try:
        finish(session.model.load_job)
        for options in (RunOptions(), RunOptions(tmp_path / "part.tif", np.s_[:50, :70])):
            session.results.segment(session.data.training[0].raw, options=options)
            finish(session.results.segment_job)
            finish(session.objects.job)
        finish(session.saver.job)
    finally:
        session.close()
    assert affseg.open_labels(tmp_path / "part.tif").shape == (50, 70)
