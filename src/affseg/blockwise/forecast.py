"""The disk space and the time that a run will take."""

import shutil
from pathlib import Path

from affseg.blockwise.events import Estimate
from affseg.errors import InputError
from affseg.progress import Event, Monitor, Progress
from affseg.store.paths import split_existing
from affseg.text import format_bytes


def check_disk_space(path: Path, needed: float) -> None:
    free = shutil.disk_usage(split_existing(path.absolute())[0]).free
    if free < needed:
        raise InputError(
            f"The result may need {format_bytes(needed)} of disk space, and only {format_bytes(free)} are free at "
            f"{path}. Make room, choose another disk, or do a part of the image (--box or --mask)."
        )


def with_estimate(monitor: Monitor, needed: float, things: str = "blocks") -> Monitor:
    """A monitor that also reports one `Estimate`, as soon as progress comes with a time."""
    is_reported = False

    def report(event: Event) -> None:
        nonlocal is_reported
        if isinstance(event, Progress) and event.seconds_left and not is_reported:
            is_reported = True
            monitor.report(Estimate(event.seconds_left, round(needed), event.total - event.done, things))
        monitor.report(event)

    return Monitor(report, monitor.token)
