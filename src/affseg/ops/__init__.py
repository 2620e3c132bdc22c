"""Pure functions on arrays, for two or three spatial axes."""
