"""The review queue: which fixes of a segmentation are likeliest, and where to look at them."""
