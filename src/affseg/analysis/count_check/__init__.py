"""Checking a model's count in random boxes: drawing them, tallying what the user has fixed, and the estimate."""
