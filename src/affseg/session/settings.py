"""The user's settings: their choices, the device and the time limit of training."""

import contextlib

from psygnal import Signal

from affseg.errors import InputError
from affseg.pipelines.datatypes import Devices
from affseg.progress import Monitor
from affseg.session.autosave import Autosave
from affseg.session.jobs import Job, JobQueue
from affseg.settings.choices import THRESHOLD, Choices, parse_choices
from affseg.settings.schema import Settings
from affseg.store.project import Project
from affseg.training.events import Budget


class UserSettings:
    #: The choices, the device or the budget.
    changed = Signal()
    #: The merge-or-split threshold is automatic again.
    threshold_reset = Signal()
    automatic_changed = Signal()

    def __init__(self, project: Project, jobs: JobQueue, autosave: Autosave) -> None:
        self._project = project
        self._autosave = autosave
        self.choices: Choices = parse_choices(project.manifest.choices)
        #: The latest values of the settings that are not chosen, as the labels or the model give them.
        self.automatic = Settings()
        #: None stands for the best device that works.
        self.device: str | None = None
        self.budget = Budget()
        self.device_job: Job[Devices] = Job(jobs, "devices", self._take_devices, needs_torch=True)

    def choose(self, choices: Choices) -> None:
        """Replace the user's choices. Those for the watershed act at once, the others when training next starts."""
        is_reset = THRESHOLD in self.choices and THRESHOLD not in choices
        self.choices = choices
        self._autosave.save_choices(choices)
        self.changed.emit()
        if is_reset:
            self.threshold_reset.emit()

    def save_again(self) -> None:
        """After work that has stored the choices as they were when it was started."""
        self._autosave.save_choices(self.choices)

    def reload(self) -> None:
        """Take the choices that another process has stored, unless the user's own are still to be saved."""
        if self._project.exists and not self._autosave.has_unsaved_choices:
            with contextlib.suppress(InputError):
                if (stored := parse_choices(self._project.manifest.choices)) != self.choices:
                    self.choices = stored
                    self.changed.emit()

    def set_device(self, device: str | None) -> None:
        self.device = device
        self.changed.emit()

    def set_budget(self, budget: Budget) -> None:
        self.budget = budget
        self.changed.emit()

    def set_automatic(self, settings: Settings) -> None:
        self.automatic = settings
        self.automatic_changed.emit()

    def probe_devices(self) -> None:
        """`device_job` gives the devices that work."""
        asked = self.device

        def work(monitor: Monitor) -> Devices:
            from affseg.pipelines.devices import probe_devices

            devices = probe_devices(asked)
            if devices.faults:
                monitor.notice(" ".join(devices.faults))
            return devices

        self.device_job.start(work)

    def _take_devices(self, devices: Devices) -> None:
        if self.device and self.device not in devices.working:
            self.set_device(devices.asked)
