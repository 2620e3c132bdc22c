"""Where the weights of the Segment Anything Model (SAM) lie on this computer, and what the user chose about them."""

import contextlib
from pathlib import Path

from affseg.errors import InputError
from affseg.store import recent
from affseg.store.atomic import write_bytes
from affseg.store.records import Record, read_record

SAM_REPOSITORY = "facebook/sam2.1-hiera-tiny"
SAM_FILES = ("config.json", "model.safetensors")


class SamChoice(Record):
    """The folder of weights that the user chose or downloaded, or their refusal."""

    folder: str | None = None
    declined: bool = False


def has_sam_files(folder: Path) -> bool:
    return all((folder / name).is_file() for name in SAM_FILES)


def read_sam_choice() -> SamChoice:
    """The user's choice. One that cannot be read counts as none, so that they are asked again."""
    with contextlib.suppress(OSError, InputError):
        return read_record(recent.data_directory() / "sam.json", SamChoice)
    return SamChoice()


def write_sam_choice(choice: SamChoice) -> None:
    write_bytes(recent.data_directory() / "sam.json", choice.model_dump_json().encode())
