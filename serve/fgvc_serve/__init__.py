"""The HTTP server."""

import fgvc  # noqa: F401  (turns off ONNX Runtime's telemetry)
