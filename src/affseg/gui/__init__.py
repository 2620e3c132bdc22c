"""The napari panel, reader, writer and samples."""
