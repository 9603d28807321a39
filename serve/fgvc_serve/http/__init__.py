"""HTTP: from a connection to an upload, and from an answer to a response."""
