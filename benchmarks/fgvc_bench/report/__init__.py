"""Reports: their tables, charts and pages, and the files that they are written to."""
