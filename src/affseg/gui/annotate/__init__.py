"""The Annotate step: painting objects, background and classes."""
