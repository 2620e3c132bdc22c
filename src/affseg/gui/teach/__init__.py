"""The Teach page: the tools, the first guess, doubts, and checks of the labels."""
