"""The Results page: segmenting, filtering, classifying and saving."""
