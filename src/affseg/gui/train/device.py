"""The choice of where networks run."""

from qtpy.QtCore import QSignalBlocker

from affseg.gui.context import Context
from affseg.gui.controls.widgets import ComboBox, Label
from affseg.pipelines.datatypes import Devices


class DeviceChoice(ComboBox):
    """Offers the CPU from the start, and each GPU once it has trained and predicted."""

    def __init__(self, context: Context) -> None:
        super().__init__("Where the network trains and segments.", {"automatic": None, "CPU": "cpu"})
        self._context = context
        #: Why any other device is not offered.
        self.faults = Label()
        self.currentIndexChanged.connect(lambda: context.session.settings.set_device(self.value))
        context.session.settings.device_job.succeeded.connect(self._offer_devices)
        context.session.settings.changed.connect(self._show_chosen)
        self._show_chosen()

    def _offer_devices(self, devices: Devices) -> None:
        working = {title: name for name, title in devices.working.items()}
        self.offer({f"automatic: {devices.working[devices.default]}": None} | working)
        self.faults.set_text(" ".join(devices.faults))
        self._show_chosen()

    def _show_chosen(self) -> None:
        with QSignalBlocker(self):
            self.value = self._context.session.settings.device
