"""Outlining objects from clicks and boxes, and getting the weights of SAM, which improves that."""

import importlib.util
from pathlib import Path

from affseg.errors import InputError
from affseg.progress import Monitor
from affseg.store.sam_files import (
    SAM_FILES,
    SAM_REPOSITORY,
    SamChoice,
    has_sam_files,
    read_sam_choice,
    write_sam_choice,
)


def is_sam_installed() -> bool:
    """Whether the packages of the extra are there. Its weights may not be."""
    return importlib.util.find_spec("transformers") is not None


def find_sam() -> Path | None:
    """The folder of SAM's weights, if they are on this computer and can be used. Never uses the network."""
    folder = read_sam_choice().folder
    return Path(folder) if folder and is_sam_installed() and has_sam_files(Path(folder)) else None


def should_offer_sam() -> bool:
    """Whether to ask the user about downloading SAM."""
    return is_sam_installed() and not read_sam_choice().declined and find_sam() is None


def decline_sam() -> None:
    write_sam_choice(SamChoice(declined=True))


def use_sam_folder(path: Path | str) -> Path:
    folder = Path(path).expanduser().resolve()
    if not has_sam_files(folder):
        raise InputError(f"{folder} does not hold SAM. Choose a folder with {' and '.join(SAM_FILES)}.")
    write_sam_choice(SamChoice(folder=str(folder)))
    return folder


def download_sam(monitor: Monitor) -> Path:
    import huggingface_hub

    files = [huggingface_hub.hf_hub_download(SAM_REPOSITORY, name) for name in SAM_FILES]
    return use_sam_folder(Path(files[0]).parent)
