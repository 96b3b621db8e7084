"""Networks on batches of images, and the runtimes that execute them."""

import os

# ONNX Runtime reads this on import. Otherwise it starts a thread that uploads usage events.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
