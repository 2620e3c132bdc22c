"""The state of one open project and its background jobs: all that the window needs, without Qt."""
