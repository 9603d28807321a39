"""`fgvc-classify`: classifying photos and folders without a server."""
