"""Classes of objects: features from a frozen network, and one layer that learns from a few clicks."""
