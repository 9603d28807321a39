"""Export: a run's deploy graph as a verified bundle."""

import fgvc  # noqa: F401  (turns off ONNX Runtime's telemetry)
