"""The Data step: opening files, and choosing raw and labels."""
