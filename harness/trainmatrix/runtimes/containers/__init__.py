"""Runtimes that start a container for each worker: Docker, Podman and Apptainer."""
