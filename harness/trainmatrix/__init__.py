"""The host side: plans the matrix, builds runtimes, runs cells and writes reports. It imports no framework."""

__version__ = "0.1.0"
