"""Reading and writing images, and the project folder."""
