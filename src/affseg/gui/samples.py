"""napari's sample data: simulated images, of which only the right-hand part is labelled."""

from affseg import simulation
from affseg.gui.layers import LayerData, layers_of
from affseg.store.image import Image, Labels, Source, StoredArray


def epithelium() -> list[LayerData]:
    return sample_layers("epithelium")


def nuclei() -> list[LayerData]:
    return sample_layers("nuclei")


def sample_layers(name: str) -> list[LayerData]:
    specimen = simulation.SAMPLES[name]()
    frame, axes = specimen.frame, "zyx"[-specimen.raw.ndim :]
    start = (0,) * (len(axes) - 1) + (specimen.raw.shape[-1] // 2,)
    raw = StoredArray(specimen.raw, f"'{name}'", axes, frame.voxel_size, frame.offset, frame.unit)
    labels = StoredArray(
        specimen.labels[..., start[-1] :],
        f"'{name} labels'",
        axes,
        frame.voxel_size,
        frame.starting_at(start).offset,
        frame.unit,
    )
    return [*layers_of(Image(raw, Source()), name), *layers_of(Labels(labels, Source()), f"{name} labels")]
