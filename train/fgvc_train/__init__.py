"""Training: data sets, one module per method, and one loop for them all."""

import os

import fgvc  # noqa: F401  (turns off ONNX Runtime's telemetry)

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
