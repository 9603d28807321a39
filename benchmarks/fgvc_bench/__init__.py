"""Measurements, their reports, and the demo."""

import fgvc  # noqa: F401  (turns off ONNX Runtime's telemetry)
