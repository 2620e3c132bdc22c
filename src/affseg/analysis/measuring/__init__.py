"""The table of measurements, its histograms and colours, and the comparison with true labels."""
