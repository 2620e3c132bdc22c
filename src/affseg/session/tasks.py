"""Stands between the session's events and the pipelines, until the session's jobs return values. Loads torch."""

from pathlib import Path

from affseg.network.devices import CPU
from affseg.network.model import load_model
from affseg.pipelines import devices
from affseg.pipelines.devices import leave_a_core  # noqa: F401
from affseg.pipelines.segment_folder import segment_folder  # noqa: F401
from affseg.pipelines.segment_interactive import predict_classes, segment_in_project, segment_view  # noqa: F401
from affseg.pipelines.training_preview import augment_patch, check_labels  # noqa: F401
from affseg.progress import Monitor
from affseg.session.events import EngineReady, ModelReady


def warm_up(asked: str | None, monitor: Monitor) -> None:
    found = devices.probe_devices(asked)
    monitor.report(EngineReady(found.working, found.default, found.asked, found.faults))
    if found.faults:
        monitor.notice(" ".join(found.faults))
    monitor.check()
    devices.warm_up_optimiser()


def load(path: Path, monitor: Monitor) -> None:
    monitor.report(ModelReady(load_model(path, CPU)))
