"""Replays the table of released bugs. It belongs to the repository, and is not installed with trainmatrix."""
