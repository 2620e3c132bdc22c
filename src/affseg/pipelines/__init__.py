"""Blocking functions that the command line, the Python functions and the window all call.

They return their results, and report only progress, notices and training events, through a `Monitor`. Each module's
docstring says whether importing it loads torch. Callers import those that do as late as they can.
"""
