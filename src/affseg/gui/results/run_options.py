"""The options for large images: where to save, which part, and on which computers."""

from pathlib import Path

from napari.layers import Labels as LabelsLayer

from affseg.errors import InputError
from affseg.geometry import parse_slices
from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, Collapsible, ComboBox, LineEdit, form, row
from affseg.gui.viewer.layers import labels_of
from affseg.gui.viewer.outputs import is_output
from affseg.pipelines.inputs import RunOptions


class RunOptionsGroup(Collapsible):
    def __init__(self, context: Context) -> None:
        self.out = LineEdit(
            "For 'This picture': the full path of a .zarr or .tif, to save the objects to when they are done. "
            "For 'Folder...': the folder for the results, or a pattern such as results/*.zarr",
            "only in the project",
        )
        self.box = LineEdit("Segment only these pixels: a range for each of (z,) y, x, as 0:500, 200:700", "all of it")
        self.from_view = Button("In view", "Fill in what is on screen, through all planes.", self._take_view)
        self.mask = ComboBox("Segment only where this labels layer is painted. Blocks outside it take no time.")
        self.keep = ComboBox(
            "Kept affinities can be looked at, and make reviewing quicker. They take several times the image's disk.",
            {"kept if the image is small": None, "kept": True, "not kept": False},
        )
        self.scheduler = LineEdit(
            "The address of a dask scheduler, such as tcp://node1:8786. "
            "Its workers must see the image and the project at the same paths.",
            "this computer",
        )
        fields = {
            "Save to": self.out,
            "Box": row(self.box, self.from_view),
            "Mask": self.mask,
            "Affinities": self.keep,
            "Cluster": self.scheduler,
        }
        super().__init__("Large images", "Where to save, which part to segment, and on which computers.", form(fields))
        self._context = context
        context.listen_to_layers(self._offer_masks)
        context.view_changed.connect(self._update)
        self._offer_masks()
        self._update()

    def options(self) -> RunOptions:
        out, box = self.out.text().strip().strip('"'), self.box.text().strip()
        path = Path(out).expanduser() if out else None
        if path and not path.is_absolute():
            raise InputError(f"It is not clear where '{out}' is. Under 'Save to', give the full path.")
        if (slices := parse_slices(box)) is None and box:
            raise InputError(f"The box cannot be '{box}'. Type one range for each axis, as in 0:500, 200:700")
        mask = None if self.mask.value is None else labels_of(self.mask.value, self._context.raw)
        return RunOptions(path, slices, mask, self.keep.value, self.scheduler.text().strip() or None)

    def _take_view(self) -> None:
        if view := self._context.view:
            spans = zip(view.box.start, view.box.stop, strict=True)
            self.box.setText(", ".join(f"{start}:{stop}" if stop - start > 1 else ":" for start, stop in spans))

    def _offer_masks(self) -> None:
        layers = (layer for layer in self._context.viewer.layers if isinstance(layer, LabelsLayer))
        self.mask.offer({"(none)": None} | {layer.name: layer for layer in layers if not is_output(layer)})

    def _update(self) -> None:
        self.from_view.block(None if self._context.view else "The image is not in view.")
