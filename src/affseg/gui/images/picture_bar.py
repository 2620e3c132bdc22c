"""The row that is always in sight: which picture is shown, the way to the others, and doubts about how it was read."""

from qtpy.QtWidgets import QLabel, QWidget

from affseg.gui.context import Context
from affseg.gui.controls.widgets import Button, ComboBox, fill_column, row
from affseg.gui.images.file_opener import FileOpener
from affseg.gui.images.label_offers import LabelOffers
from affseg.gui.images.picture_layers import PictureLayers
from affseg.gui.images.readings import Readings
from affseg.pipelines.pictures import ProjectPicture


class PictureBar(QWidget):
    def __init__(self, context: Context, layers: PictureLayers) -> None:
        super().__init__()
        self._context, self._layers, self._data = context, layers, context.session.data
        self._offered: list[tuple[str, ProjectPicture]] | None = None
        self.previous = Button("◀", "Look at the picture before this one. Key: Page Up", lambda: self._step(-1))
        self.next = Button("▶", "Look at the next picture. Key: Page Down", lambda: self._step(1))
        self.picture = ComboBox("The picture that you look at. Looking changes nothing that is learned from.")
        self.position = QLabel()
        self.opener = FileOpener(context, layers)
        self.readings, self.offers = Readings(context, layers), LabelOffers(context, layers)
        for arrow in (self.previous, self.next):
            arrow.setFixedWidth(26)
        fill_column(
            self, row(self.previous, self.picture, self.position, self.next, self.opener), self.readings, self.offers
        )
        self.picture.activated.connect(lambda _: self._choose())
        context.bind_key("PageUp", self.previous.click)
        context.bind_key("PageDown", self.next.click)
        for signal in (layers.changed, self._data.pictures_changed, context.view_changed):
            signal.connect(self._update)

    def _choose(self) -> None:
        if picture := self.picture.value:
            self._layers.turn_to(picture)

    def _neighbour(self, step: int) -> ProjectPicture | None:
        pictures = self._data.pictures
        place = pictures.index(self._data.current) + step if self._data.current in pictures else 0
        return pictures[place] if 0 <= place < len(pictures) else None

    def _next_sample(self, step: int) -> int | None:
        """A file that holds several pictures is paged through first."""
        if not (reference := self._context.reference):
            return None
        sample = reference.to_voxel(self._context.viewer.dims.point)[0] + step
        return sample if 0 <= sample < reference.image.samples else None

    def _step(self, step: int) -> None:
        context = self._context
        if (sample := self._next_sample(step)) is None and (picture := self._neighbour(step)):
            self._layers.turn_to(picture)
            sample = context.raw.samples - 1 if context.raw and step < 0 else 0
        if context.reference and sample is not None:
            context.reference.show_sample(context.viewer, sample)
        self._update()

    def _update(self) -> None:
        listed = [(picture.name, picture) for picture in self._data.pictures]
        if listed != self._offered:
            self._offered = listed
            self.picture.offer_all(listed or [("Open an image, or drop it here", None)])
        self.picture.set_silently(self._data.current)
        image, sample = self._context.raw, self._next_sample(0)
        self.position.setText(
            f"{sample + 1}/{image.samples}" if image and image.samples > 1 and sample is not None else ""
        )
        for button, step, end in ((self.previous, -1, "first"), (self.next, 1, "last")):
            has_more = self._next_sample(step) is not None or self._neighbour(step)
            button.block(None if has_more else f"This is the {end} picture.")
