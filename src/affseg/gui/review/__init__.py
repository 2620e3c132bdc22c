"""The Review step: doubts, the tools that correct, and classes of objects."""
