"""The link to napari: layers as images, our own layers, and the mouse and keys on the canvas."""
