"""The Segment step: live outlines, whole images and folders."""
