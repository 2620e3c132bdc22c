"""The files of the Segment Anything Model (SAM): finding, checking and downloading them, and the user's choice."""

import contextlib
import io
from pathlib import Path
from typing import Any

import safetensors
from tqdm import tqdm

from affseg.errors import InputError
from affseg.progress import Cancelled, Monitor
from affseg.store import recent
from affseg.store.atomic import write_bytes
from affseg.store.formats.read_errors import reason
from affseg.store.limits import MAX_METADATA_BYTES, check_tensor_file
from affseg.store.records import Record, parse_json, read_record

SAM_REPOSITORY = "facebook/sam2.1-hiera-tiny"
SAM_CONFIG, SAM_WEIGHTS = "config.json", "model.safetensors"
SAM_NOT_INSTALLED = "SAM needs an extra package: run 'pip install napari-affseg[pretrained]'."
_REMEDY = f"Choose a folder with {SAM_CONFIG} and {SAM_WEIGHTS} of {SAM_REPOSITORY}, or download them again."


class SamChoice(Record):
    """The folder of weights that the user chose or downloaded, and whether they refused the download."""

    folder: str | None = None
    declined: bool = False


def read_sam_choice() -> SamChoice:
    """The user's choice. One that cannot be read counts as none, so that they are asked again."""
    with contextlib.suppress(OSError, InputError):
        return read_record(recent.data_directory() / "sam.json", SamChoice)
    return SamChoice()


def write_sam_choice(choice: SamChoice) -> None:
    write_bytes(recent.data_directory() / "sam.json", choice.model_dump_json().encode())


def unusable_sam(folder: Path, cause: str) -> InputError:
    return InputError(f"SAM cannot be loaded from {folder} ({cause.rstrip('.')}). {_REMEDY}")


def check_sam_folder(folder: Path) -> dict[str, Any]:
    """The configuration in a folder of SAM 2's weights. Refuses any other folder, and files that are cut off."""
    for name in (SAM_CONFIG, SAM_WEIGHTS):
        if not (folder / name).is_file():
            raise unusable_sam(folder, f"it has no {name}")
    try:
        with (folder / SAM_CONFIG).open("rb") as file:
            stated = parse_json(file.read(MAX_METADATA_BYTES), folder / SAM_CONFIG, _REMEDY)
        check_tensor_file(folder / SAM_WEIGHTS, _REMEDY)
        with safetensors.safe_open(folder / SAM_WEIGHTS, "numpy"):
            pass
    except (OSError, safetensors.SafetensorError) as error:
        raise unusable_sam(folder, reason(error)) from error
    if not isinstance(stated, dict) or stated.get("model_type") not in ("sam2", "sam2_video"):
        raise unusable_sam(folder, "it is not SAM 2 in the format of the transformers library")
    return stated


def hub_cache_folder() -> Path | None:
    """Where the hub's client has put SAM's weights on this computer, if it has. Never uses the network."""
    import huggingface_hub

    file = huggingface_hub.try_to_load_from_cache(SAM_REPOSITORY, SAM_WEIGHTS)
    return Path(file).parent if isinstance(file, str) else None


def download_from_hub(monitor: Monitor) -> Path:
    """Download SAM into the cache of the hub's client, which never keeps a part of a file. Returns its folder."""
    import huggingface_hub

    class Progress(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(total=options.get("total"), initial=options.get("initial", 0), file=io.StringIO())

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            monitor.progress("Downloading SAM", int(self.n), int(self.total or self.n))

    try:
        for name in (SAM_CONFIG, SAM_WEIGHTS):
            monitor.check()
            file = huggingface_hub.hf_hub_download(SAM_REPOSITORY, name, tqdm_class=Progress)
    except Cancelled:
        raise
    except Exception as error:  # The hub's client and its transports share no type of error.
        monitor.check()
        raise InputError(
            f"SAM could not be downloaded ({reason(error).rstrip('.')}). Outlining works without it. Try again later, "
            f"or get {SAM_CONFIG} and {SAM_WEIGHTS} of {SAM_REPOSITORY} on another computer, and choose their folder."
        ) from error
    return Path(file).parent
