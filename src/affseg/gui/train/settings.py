"""The choices on the Train page itself: device, effort and starting point; and the sentence on what Train will do."""

from pathlib import Path

from qtpy.QtWidgets import QFileDialog

from affseg.gui.context import Context
from affseg.gui.controls.widgets import ComboBox, Label
from affseg.pipelines.datatypes import Devices
from affseg.pipelines.models import ModelWord
from affseg.pipelines.project import GENERAL_START
from affseg.session.session import Session
from affseg.settings.choices import FIELDS, changed_choices, fixed_changes, title_of

EFFORT = "network.effort"
_NOTHING, _ANOTHER = "nothing", "another model..."


class DeviceChoice(ComboBox):
    """The choice of device. It offers the CPU from the start, and each GPU once it has trained and predicted."""

    def __init__(self, context: Context) -> None:
        super().__init__("Where the network trains and segments.", {"automatic": None, "CPU": "cpu"})
        self._context = context
        #: Why any other device is not offered.
        self.faults = Label()
        self.currentIndexChanged.connect(lambda: context.session.settings.set_device(self.value))
        context.session.settings.device_job.succeeded.connect(self._offer_devices)
        context.session.settings.changed.connect(self._show_chosen)
        context.changed.connect(self._update)
        self._show_chosen()

    def _offer_devices(self, devices: Devices) -> None:
        working = {title: name for name, title in devices.working.items()}
        self.offer({f"automatic: {devices.working[devices.default]}": None} | working)
        self.faults.set_text(" ".join(devices.faults))
        self._show_chosen()

    def _show_chosen(self) -> None:
        self.set_silently(self._context.session.settings.device)

    def _update(self) -> None:
        self.block("Stop training first." if self._context.session.training.is_running else None)


class EffortChoice(ComboBox):
    """The size of the network. It follows the device and the time limit, until the user picks another."""

    def __init__(self, context: Context) -> None:
        super().__init__(str(FIELDS[EFFORT].description), {name: name for name in ("quick", "standard", "thorough")})
        self._context = context
        self.activated.connect(self._picked)
        context.changed.connect(self._update)
        context.session.settings.changed.connect(self._update)

    @property
    def _unchosen(self) -> str:
        session = self._context.session
        return session.model.trained.network.effort if session.model.trained else session.checks.default_effort

    def _picked(self) -> None:
        others = {key: value for key, value in self._context.session.settings.choices.items() if key != EFFORT}
        self._context.choose(others if self.value == self._unchosen else others | {EFFORT: self.value})

    def _update(self) -> None:
        self.value = self._context.session.settings.choices.get(EFFORT, self._unchosen)
        self.block(self._context.session.network_blocker)


class StartChoice(ComboBox):
    """What a new network starts from. The first entry is what it would start from now."""

    def __init__(self, context: Context) -> None:
        super().__init__(
            "A network that has learned similar images needs fewer labels. For another project's, choose its "
            "best.safetensors. 'Nothing' is random weights, and sets any pretraining aside."
        )
        self._context = context
        self.activated.connect(self._picked)
        context.changed.connect(self._update)

    def _picked(self) -> None:
        model, picked = self._context.session.model, self.value
        with self._context.user_action():
            if picked == GENERAL_START.name:
                model.start_from(Path(ModelWord.GENERAL))
            elif picked == _NOTHING:
                model.start_from_scratch()
            elif picked == _ANOTHER:
                kinds = "Models (*.safetensors *.zip)"
                if name := QFileDialog.getOpenFileName(self._context.window, "Start from a model", "", kinds)[0]:
                    model.start_from(Path(name))

    def _update(self) -> None:
        session = self._context.session
        start = "where it stopped" if session.model.trained else session.checks.start_name or _NOTHING
        if self.itemText(0) != start:
            self.offer({name: name for name in (start, GENERAL_START.name, _NOTHING, _ANOTHER)})
        self.setCurrentIndex(0)
        begun = "The network has begun to learn. Press 'New run' to start another." if session.model.trained else None
        self.block(session.network_blocker or begun)


def describe_outlook(session: Session) -> str:
    """What Train will do, if that is not simply to go on."""
    model, name, choices = session.model, session.model.imported_name, session.settings.choices
    if model.trained and (changed := changed_choices(model.trained, choices)):
        fixed = fixed_changes(model.trained, choices)
        first, *others = fixed or changed
        subject = f"'{title_of(first)}'{' and more have' if others else ' has'} changed"
        when = "Stop, and then " if session.training.is_running else ""
        action = "starts a new run" if fixed else "goes on with that"
        return f"{subject}. {when}Train {action}. The run so far is kept."
    if not (name and session.data.training) or session.network_blocker:
        return ""
    if model.trained:
        other_way = "" if model.is_foreign else f" To fine-tune {name}, press 'New run'."
        return f"Train continues this project's own network, which then replaces {name}.{other_way}"
    if model.starting_point and model.starting_point.path == session.project.loaded_path:
        return f"Train starts from {name}, and fine-tunes it. 'New run' returns to it."
    why = "Another program's model cannot be trained here. " if model.is_foreign else ""
    return f"{why}Train starts a new network from {session.checks.start_name or 'nothing'}, which replaces {name}."
