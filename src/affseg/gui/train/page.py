"""The Train page: the curves, and the settings."""

from qtpy.QtWidgets import QWidget

from affseg.gui.context import Context
from affseg.gui.controls.widgets import column, fill_page, form
from affseg.gui.train.settings import DeviceChoice, EffortChoice, SettingsGroups


class TrainPage(QWidget):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self.effort, self.device = EffortChoice(context), DeviceChoice(context)
        self.settings = SettingsGroups(context, column(form({"Device": self.device}), self.device.faults))
        fill_page(self, form({"Effort": self.effort}), self.settings.widget)
