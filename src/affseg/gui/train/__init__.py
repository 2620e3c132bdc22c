"""The Train step: its buttons, curve, snapshots and settings."""
