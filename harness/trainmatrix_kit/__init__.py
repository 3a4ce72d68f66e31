"""The side inside the runtime."""
