"""The table of measurements, and its link to the viewer."""
