"""The blocking functions that the command line, the Python functions and the window all call."""
