"""`fgvc-eval`: how often a bundle is right as it is served, and which photos it gets wrong."""
