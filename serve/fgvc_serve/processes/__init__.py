"""The server as one process, as several, or on a Ray cluster."""
