"""The Images page, and the link between the project's pictures and the viewer's layers."""
