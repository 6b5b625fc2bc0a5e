"""A simulated API, which refuses what the real one refuses."""
