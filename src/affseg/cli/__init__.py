"""The `affseg` command: arguments in, progress and results out."""
