"""The folded forms of the Train step."""

import numpy as np
from qtpy.QtWidgets import QWidget

from affseg.gui.context import Context
from affseg.gui.controls.forms import SettingsForm
from affseg.gui.controls.pictures import Picture, outlined
from affseg.gui.controls.widgets import Button, Collapsible, Label, column
from affseg.gui.train.start_from import StartFromGroup
from affseg.pipelines.datatypes import AugmentedPatches, LabelCheck
from affseg.pipelines.messages import describe_network
from affseg.settings.schema import Settings
from affseg.training.events import Started

_SECTIONS = ("data", "network", "targets", "augment", "training", "validation", "snapshots")
_PICTURE_WIDTH = 290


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
        tiles = list(map(outlined, patches.raw, patches.codes))
        half = len(tiles) // 2
        self.examples.draw(np.vstack([np.hstack(tiles[:half]), np.hstack(tiles[half:])]), _PICTURE_WIDTH)

    def _update(self) -> None:
        self.another.block(None if self._context.session.data.training else "Choose or paint labels first.")
