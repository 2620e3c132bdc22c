"""Writing the simulated experiment as a folder of TIFFs, as a microscope would leave it. Does not load torch."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from affseg.errors import InputError
from affseg.simulation.translocation import CHANNEL_NAMES, Field, experiment
from affseg.store.image import Image, ImageSpec, StoredArray
from affseg.store.saving import save


def write_sample_experiment(folder: Path, fields: Mapping[str, Field] | None = None) -> Mapping[str, Field]:
    """Write DMSO/field1.tif, drug/field1.tif and so on into a new or empty `folder`. Returns their truth, by stem."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty. Choose a new or empty folder for the simulated experiment.")
    fields = fields or experiment()
    for stem, field in fields.items():
        stored = StoredArray(field.raw, stem, "cyx", **asdict(field.frame), attributes={"channel_names": CHANNEL_NAMES})
        save(Image(stored, ImageSpec()), folder / f"{stem}.tif")
    return fields
