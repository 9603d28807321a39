"""One module for each `fgvc-bench` command."""
