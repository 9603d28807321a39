"""Inference: from an upload to a model's outputs."""
