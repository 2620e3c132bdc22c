"""Self-supervised pretraining on raw data without labels: its tasks, and the loop that runs them."""
