"""The fields in which the user says how another program has laid out its affinities."""

from affseg.gui.controls.widgets import ComboBox, LineEdit, form
from affseg.inference.affinity_format import AffinityHints


class LayoutForm:
    def __init__(self) -> None:
        self.offsets = LineEdit(
            "For each channel in turn, the neighbour that it is about, in (z,) y and x: as they were given to the "
            "program that made it. If one channel is the foreground, put the word foreground in its place.",
            "such as (-1, 0), (0, -1)",
        )
        self.polarity = ComboBox(
            "Where the affinities are bright. gunpowder's are inside objects, and torch_em's at boundaries.",
            {"find out from the values": None, "inside objects": "inside", "at boundaries": "boundary"},
        )
        self.widget = form({"Offsets": self.offsets, "Bright": self.polarity})

    def show(self, layout: AffinityHints) -> None:
        self.offsets.setText(str(layout))
        self.offsets.setCursorPosition(0)
        self.polarity.value = layout.polarity

    def read(self) -> AffinityHints:
        return AffinityHints.parse(self.offsets.text(), self.polarity.value)
