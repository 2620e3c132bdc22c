"""Plain Qt parts that every step is built from."""
