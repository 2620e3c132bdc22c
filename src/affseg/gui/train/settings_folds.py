"""The folded forms of the Train step."""

import numpy as np
from qtpy.QtWidgets import QWidget

from affseg.gui.context import Context
from affseg.gui.controls.forms import SettingsForm
from affseg.gui.controls.pictures import Picture, outlined
from affseg.gui.controls.widgets import Button, Fold, Text, column
from affseg.gui.train.start_fold import StartFold
from affseg.pipelines.messages import describe_network
from affseg.session.events import Augmented, Checked
from affseg.settings.schema import Settings
from affseg.training.events import Started

_SECTIONS = ("data", "network", "targets", "augment", "training", "validation", "snapshots")
_PICTURE_WIDTH = 290


class SettingsFolds:
    def __init__(self, context: Context, device: QWidget) -> None:
        self._context, self._seed = context, 0
        self.forms = {section: SettingsForm(context, section) for section in _SECTIONS}
        self.network = Text()
        self.examples = Picture("Top left: a patch of your data. The others: the same patch, augmented.")
        self.another = Button("Another patch", "Show the augmentation on another part of your data.", self._another)
        above: dict[str, list[QWidget]] = {"network": [self.network], "augment": [self.examples, self.another]}
        self.folds = {
            section: Fold(
                str(Settings.model_fields[section].title),
                "Values in bold are yours; the others follow from the data. Changes apply when you next press Train.",
                column(*above.get(section, []), form.widget),
            )
            for section, form in self.forms.items()
        }
        self.start = StartFold(context)
        body = column(device, self.start.widget, *self.folds.values())
        body.setContentsMargins(10, 0, 0, 0)
        self.widget = Fold("Settings", "The defaults follow from your data, and rarely need changing.", body)
        self.folds["augment"].opened.connect(self._preview)
        context.choices_changed.connect(self._preview)
        context.happened.connect(self._follow)
        context.changed.connect(self._update)

    def _another(self) -> None:
        self._seed += 1
        self._preview()

    def _preview(self) -> None:
        if self.folds["augment"].heading.isChecked() and self._context.session.data.training:
            self._context.session.show_augmentation(self._seed)

    def _follow(self, kind: str, event: object) -> None:
        if isinstance(event, Checked | Started):
            self.network.say(describe_network(event.settings, event.parameters) + " voxels.")
        elif isinstance(event, Augmented):
            tiles = list(map(outlined, event.raw, event.codes))
            half = len(tiles) // 2
            self.examples.draw(np.vstack([np.hstack(tiles[:half]), np.hstack(tiles[half:])]), _PICTURE_WIDTH)

    def _update(self) -> None:
        self.another.block(None if self._context.session.data.training else "Choose or paint labels first.")
