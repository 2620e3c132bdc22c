"""The Train page, with its curves, and the inspector, settings and runs that it opens."""
