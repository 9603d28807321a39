"""The largest image. Apart from the decoders, so that a command's `--help` need not load them."""

MAX_PIXELS = 250_000_000
MAX_SIDE = 65_535
