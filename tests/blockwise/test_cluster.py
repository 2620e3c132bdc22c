import socket

import numpy as np
import psutil
import pytest
import tifffile
from distributed import Client, LocalCluster

import affseg
from affseg.blockwise import cluster, plan
from affseg.blockwise.events import Estimate
from affseg.pipelines.inputs import RunOptions, gather_inputs
from affseg.pipelines.models import open_model
from affseg.pipelines.segment import segment_images
from affseg.progress import NO_MONITOR, Monitor, Progress
from affseg.store.image import ImageSpec

from helpers import cells


@pytest.fixture(scope="module")
def workers():
    """A real scheduler, and two worker processes on this computer."""
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as started:
        yield started


def test_a_task_that_fails_once_is_tried_again(workers, tmp_path):
    class Flaky(int):
        def __abs__(self):
            (tmp_path / "tried").exists() or (tmp_path / "tried").touch() or 1 / 0
            return 7

    with cluster.connected(workers.scheduler_address) as runner:
        assert [result for _, result in runner.map(abs, [Flaky()], NO_MONITOR, "")] == [7]


def test_a_batch_on_a_cluster_loads_the_model_once_on_each_worker(workers, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(4):
        tifffile.imwrite(f"{number}.tif", cells(number % 2).raw)
    found = affseg.segment(trained, "*.tif", "out", scheduler=workers.scheduler_address)
    np.testing.assert_array_equal(found[3].read(), affseg.segment(trained, cells(1).raw).read())

    def loads():
        from affseg.inference.own_model import _load_on_worker

        return _load_on_worker.cache_info().misses

    with Client(workers, set_as_default=False) as client:
        assert max(client.run(loads).values()) == 1


def test_killing_a_worker_changes_nothing(workers, trained, tmp_path, monkeypatch):
    monkeypatch.setitem(plan.BLOCK, 2, (32, 48))
    tifffile.imwrite(tmp_path / "raw.tif", cells(1).raw)
    victim, events = psutil.Process(workers.workers[0].pid), []

    def report(event):
        events.append(event)
        if isinstance(event, Progress) and (event.task, event.done) == ("Segmenting", 3):
            victim.kill()

    options = RunOptions(tmp_path / "out.zarr", scheduler=workers.scheduler_address)
    inputs = gather_inputs(tmp_path / "raw.tif", ImageSpec(), options, NO_MONITOR)
    model = open_model(trained, {}, None, on_cluster=True)
    segment_images(model, inputs, Monitor(report))
    assert not victim.is_running()
    assert sum(isinstance(event, Estimate) for event in events) == 1
    expected = affseg.segment(trained, cells(1).raw).read()
    np.testing.assert_array_equal(affseg.open_labels(tmp_path / "out.zarr").read(), expected)


def test_a_scheduler_that_does_not_answer_is_named(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(affseg.InputError, match=f"No dask scheduler answers at {address}"):
            affseg.segment(trained, cells().raw, tmp_path / "out.zarr", scheduler=address)
    assert not list(tmp_path.iterdir())


def test_workers_measure_the_same_threshold_as_this_computer(workers, tmp_path, monkeypatch):
    monkeypatch.setitem(plan.BLOCK, 2, (64, 64))
    tifffile.imwrite(tmp_path / "raw.tif", cells().raw)
    found = affseg.segment(
        "threshold", tmp_path / "raw.tif", tmp_path / "out.zarr", scheduler=workers.scheduler_address
    )
    assert found.read().any()
    np.testing.assert_array_equal(found.read(), affseg.segment("threshold", cells().raw).read())
