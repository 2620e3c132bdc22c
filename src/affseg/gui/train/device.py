"""The choice of where networks run."""

from qtpy.QtCore import QSignalBlocker

from affseg.gui.context import Context
from affseg.gui.controls.widgets import Choice, Text
from affseg.session.events import EngineReady


class DeviceChoice(Choice):
    """Offers the CPU from the start, and each GPU once it has trained and predicted."""

    def __init__(self, context: Context) -> None:
        super().__init__("Where the network trains and segments.", {"automatic": None, "CPU": "cpu"})
        self._context = context
        #: Why any other device is not offered.
        self.faults = Text()
        self.currentIndexChanged.connect(self._picked)
        context.happened.connect(self._follow)
        context.choices_changed.connect(self._show_chosen)
        self._show_chosen()

    def _picked(self) -> None:
        self._context.session.device = self.value
        # The default settings follow the device.
        self._context.choices_changed.emit()

    def _follow(self, kind: str, event: object) -> None:
        if isinstance(event, EngineReady):
            working = {title: name for name, title in event.devices.items()}
            self.offer({f"automatic: {event.devices[event.default]}": None} | working)
            self.faults.say(" ".join(event.faults))
            self._show_chosen()
            if event.faults:
                # The labels may have been checked for a device that has now been dropped.
                self._context.choices_changed.emit()

    def _show_chosen(self) -> None:
        with QSignalBlocker(self):
            self.value = self._context.session.device
