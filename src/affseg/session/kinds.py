"""The project's kinds of object, of which one is open, and what is measured inside and around its objects."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from psygnal import Signal

from affseg.errors import InputError
from affseg.pipelines.kinds import DEFAULT_KIND, OtherKind, Relating
from affseg.pipelines.pictures import share_pictures
from affseg.pipelines.project import ProjectLock
from affseg.session.data import DataController
from affseg.session.settings import UserSettings
from affseg.store.image import Image
from affseg.store.project import Project, Relations

_MAX_NAME_LENGTH = 40

Channels = tuple[int, ...] | None


class KindController:
    relations_changed = Signal()

    def __init__(self, project: Project, lock: ProjectLock, data: DataController, settings: UserSettings) -> None:
        self._project = project
        self._lock = lock
        self._data = data
        self._other = partial(OtherKind, device=lambda: settings.device)
        self.others = [self._other(kind) for kind in project.other_kinds()]
        stored = project.manifest.relations or Relations()
        inside = tuple(kind for kind in self.others if kind.project.kind_key in stored.inside)
        self.relating = Relating(inside, stored.ring)

    @property
    def name(self) -> str:
        return self._project.manifest.kind or DEFAULT_KIND

    def check_names(self, *names: str) -> None:
        """Refuse a name for the open kind, and any for a new one, that could not head a column."""
        taken = {kind.name.casefold() for kind in self.others}
        for name in names:
            if not 0 < len(name) <= _MAX_NAME_LENGTH:
                raise InputError(f"Give each kind a name of up to {_MAX_NAME_LENGTH} letters, such as nuclei.")
            if name.casefold() in taken:
                raise InputError(f"There is a kind called '{name}' already. Choose another name.")
            taken.add(name.casefold())

    def change(self, name: str, channels: Channels) -> None:
        """Name the open kind, and choose the channels that its network sees."""
        self.check_names(name)
        self._lock.take()
        self._data.set_channels(channels)
        self._project.update(kind=name)
        self._data.save_again()

    def add(self, name: str, channels: Channels) -> Path:
        """Make a kind that has the same pictures, and no labels or model yet. Returns the folder to open it by."""
        self.check_names(self.name, name)
        if image := self._data.image:
            Image(image.stored, image.source.model_copy(update={"channels": channels}))  # Refuses those it lacks.
        self.change(self.name, self._data.channels)
        self._data.autosave.flush()
        kind = self._project.new_kind(name)
        share_pictures(self._project, kind, channels)
        self.others.append(self._other(kind))
        return kind.folder

    def relate(self, inside: Sequence[OtherKind], ring: int | None) -> None:
        self.relating = Relating(tuple(inside), ring)
        self.relations_changed.emit()
        if self._project.exists:
            self._lock.take()
            self._project.update(relations=Relations(inside=tuple(k.project.kind_key for k in inside), ring=ring))
