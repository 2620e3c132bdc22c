"""Predicting and segmenting a box or a whole image with a frozen model."""
