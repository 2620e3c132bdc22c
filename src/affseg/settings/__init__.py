"""Every setting, declared once, and the defaults that follow from the data."""
