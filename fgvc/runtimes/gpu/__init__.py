"""What the GPU runtimes share."""
