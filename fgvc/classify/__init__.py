"""`fgvc-classify`: files and folders to a table."""
