"""These run on the stand-in for CUDA, which `make test-gpu-path` builds and activates."""

import os

collect_ignore_glob = [] if "NULL_CUDA_GPUS" in os.environ else ["*"]
