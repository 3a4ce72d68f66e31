"""The judges of what the probe saw in a user's own script."""
