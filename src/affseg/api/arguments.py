"""What the public functions share."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from affseg.errors import InputError
from affseg.progress import Event, Monitor, Notice
from affseg.settings.choices import Choices, parse_choices, read_settings_file

PathLike = str | os.PathLike[str]
SettingsLike = Mapping[str, Any] | PathLike | None


def listed(images: Any) -> list[Any]:
    return [] if images is None else list(images) if isinstance(images, list | tuple) else [images]


def path_of(value: PathLike, parameter: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"'{parameter}' takes a path, and not a {type(value).__name__}. Name a file or a folder.")
    if not str(value).strip():
        raise InputError(f"The path for '{parameter}' is empty. Name a file or a folder.")
    return Path(value).expanduser()


def path_or_none(value: PathLike | None, parameter: str) -> Path | None:
    return None if value is None else path_of(value, parameter)


def choices_of(settings: SettingsLike) -> Choices:
    if settings is None or isinstance(settings, Mapping):
        return parse_choices(settings or {})
    return read_settings_file(path_of(settings, "settings"))


def _log(event: Event) -> None:
    if isinstance(event, Notice):
        logging.getLogger("affseg").warning(event.text)


LOGGING = Monitor(_log)
