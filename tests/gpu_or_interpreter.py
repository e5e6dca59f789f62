"""Loaded before anything imports Triton, so that the suite is the same on every machine.

Only `make test-gpu` gets a real GPU, and it fails without one.
"""

import os

ON_A_GPU = os.environ.get("TOKENLIFT_TEST_GPU") == "1"

if ON_A_GPU:
    os.environ.pop("TRITON_INTERPRET", None)
else:
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", XFORMERS_ENABLE_TRITON="1")
