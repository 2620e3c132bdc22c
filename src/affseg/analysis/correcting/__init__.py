"""Corrections of a segmentation: the edits that gestures make, their journal, and the objects that result."""
