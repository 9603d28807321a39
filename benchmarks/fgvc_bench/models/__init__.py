"""Models that are made for measuring."""
