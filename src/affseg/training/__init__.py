"""Patches, the step-wise trainer, validation and snapshots."""
