"""The settings of the Train step: device, effort, starting point, and the forms for all the rest."""

from pathlib import Path

import numpy as np
from qtpy.QtWidgets import QFileDialog, QWidget

from affseg.gui.context import Context
from affseg.gui.controls.forms import SettingsForm
from affseg.gui.controls.widgets import Button, Collapsible, ComboBox, Label, Picture, column, row
from affseg.pipelines.datatypes import AugmentedPatches, Devices, LabelCheck
from affseg.pipelines.messages import describe_network
from affseg.pipelines.models import ModelWord
from affseg.settings.choices import FIELDS
from affseg.settings.schema import Settings
from affseg.training.events import Started

_SECTIONS = ("data", "network", "targets", "augment", "training", "validation", "snapshots")
_PICTURE_WIDTH = 290
EFFORT = "network.effort"
_FIXED = "The effort sets the size of the network, which is fixed once it trains. See Project > Start training over."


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
        self._show_chosen()

    def _offer_devices(self, devices: Devices) -> None:
        working = {title: name for name, title in devices.working.items()}
        self.offer({f"automatic: {devices.working[devices.default]}": None} | working)
        self.faults.set_text(" ".join(devices.faults))
        self._show_chosen()

    def _show_chosen(self) -> None:
        self.set_silently(self._context.session.settings.device)


class EffortChoice(ComboBox):
    """The size of the network. It follows the device and the time limit, until the user picks another."""

    def __init__(self, context: Context) -> None:
        super().__init__(str(FIELDS[EFFORT].description), {name: name for name in ("quick", "standard", "thorough")})
        self._context = context
        self.activated.connect(self._picked)
        context.changed.connect(self._update)
        context.session.settings.changed.connect(self._update)

    def _picked(self) -> None:
        session = self._context.session
        others = {key: value for key, value in session.settings.choices.items() if key != EFFORT}
        self._context.choose(others if self.value == session.checks.default_effort else others | {EFFORT: self.value})

    def _update(self) -> None:
        session = self._context.session
        chosen = session.settings.choices.get(EFFORT, session.checks.default_effort)
        self.value = session.model.trained.network.effort if session.model.trained else chosen
        self.block(_FIXED if session.model.trained or session.training.is_running else None)


class StartFromGroup:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._model = context.session.model
        self.origin = Label()
        self.general = Button(
            "General model",
            "Start from the model that comes with AffSeg, and fine-tune it.",
            lambda: self._start_from(Path(ModelWord.GENERAL)),
        )
        self.model = Button(
            "Earlier model...",
            "Start from what another project has learned, and fine-tune it: choose its best.safetensors.",
            self._ask_for_model,
        )
        self.nothing = Button("Nothing", "Start from random weights. Any pretraining is set aside.", self._forget)
        self.freeze = SettingsForm(context, "training.freeze_encoder")
        self.freeze.reset.hide()
        self.freeze.widget.setContentsMargins(0, 0, 0, 0)
        body = column(self.origin, row(self.general, self.model, self.nothing), self.freeze.widget)
        body.setContentsMargins(10, 0, 0, 0)
        self.widget = Collapsible("Start from", "A network that has learned similar images needs fewer labels.", body)
        context.changed.connect(self._update)

    def _ask_for_model(self) -> None:
        kinds = "Models (*.safetensors *.zip)"
        if name := QFileDialog.getOpenFileName(self._context.window, "Start from a model", "", kinds)[0]:
            self._start_from(Path(name))

    def _start_from(self, path: Path) -> None:
        with self._context.user_action():
            self._model.start_from(path)

    def _forget(self) -> None:
        with self._context.user_action():
            self._model.start_from_scratch()

    def _update(self) -> None:
        start, reason = None, self._context.session.network_blocker
        if self._model.trained:
            self.origin.set_text("Training resumes where it stopped.")
            reason = reason or "The network has begun to learn. To start it anew: Project > Start training over."
        else:
            start = self._context.session.checks.start_name
            self.origin.set_text(f"Train will start from {start or 'nothing'}.")
        self.general.block(reason)
        self.model.block(reason)
        self.nothing.block(reason or (None if start else "It starts from nothing already."))


class SettingsGroups:
    def __init__(self, context: Context, device: QWidget) -> None:
        self._context, self._seed = context, 0
        self.forms = {section: SettingsForm(context, section) for section in _SECTIONS}
        self.network = Label()
        self.examples = Picture("Top left: a patch of your data. The others: the same patch, augmented.")
        self.another = Button("Another patch", "Show the augmentation on another part of your data.", self._another)
        above: dict[str, list[QWidget]] = {"network": [self.network], "augment": [self.examples, self.another]}
        self.folds = {
            section: Collapsible(
                str(Settings.model_fields[section].title),
                "Values in bold are yours; the others follow from the data. Changes apply when you next press Train.",
                column(*above.get(section, []), form.widget),
            )
            for section, form in self.forms.items()
        }
        self.start = StartFromGroup(context)
        body = column(device, self.start.widget, *self.folds.values())
        body.setContentsMargins(10, 0, 0, 0)
        self.widget = Collapsible("Settings", "The defaults follow from your data, and rarely need changing.", body)
        self.folds["augment"].opened.connect(self._preview)
        context.session.settings.changed.connect(self._preview)
        context.session.checks.labels_job.succeeded.connect(self._describe_network)
        context.session.checks.augment_job.succeeded.connect(self._show_patches)
        context.session.training.job.on(Started, self._describe_network)
        context.changed.connect(self._update)

    def _another(self) -> None:
        self._seed += 1
        self._preview()

    def _preview(self) -> None:
        if self.folds["augment"].heading.isChecked() and self._context.session.data.training:
            self._context.session.checks.preview_augmentation(self._seed)

    def _describe_network(self, plan: LabelCheck | Started) -> None:
        self.network.set_text(describe_network(plan.settings, plan.parameters) + " voxels.")

    def _show_patches(self, patches: AugmentedPatches) -> None:
        tiles = list(map(_outlined, patches.raw, patches.codes))
        half = len(tiles) // 2
        self.examples.draw(np.vstack([np.hstack(tiles[:half]), np.hstack(tiles[half:])]), _PICTURE_WIDTH)

    def _update(self) -> None:
        self.another.block(None if self._context.session.data.training else "Choose or paint labels first.")


def _outlined(raw: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Grey `raw`, (y, x), with the outlines of the objects in orange and a gap around it, as (y, x, 3)."""
    ids, rgb = np.maximum(codes, 0), np.repeat(raw[..., None], 3, axis=-1)
    rgb[1:, 1:][(ids[1:, 1:] != ids[:-1, 1:]) | (ids[1:, 1:] != ids[1:, :-1])] = (1, 0.6, 0.1)
    return np.pad(rgb, [(1, 1), (1, 1), (0, 0)], constant_values=0.3)
