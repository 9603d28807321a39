"""Checkpoints of the official DCL and Cross-X code, and of Hawkeye, as runs."""
