"""Clips, from video files or arrays. They are listed, checked and split as images are."""
