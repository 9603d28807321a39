"""The measurements behind the `fgvc-bench` commands. Each returns sections of a report."""
