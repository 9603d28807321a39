"""Plumbing that the commands share. Nothing here knows about models."""
