"""The cell of a user's own script: it starts the script's ranks under the probe, and checks what they report."""
