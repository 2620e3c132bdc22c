"""Readers for each file format, and for the metadata that the field's tools put in them."""
