"""Loaded before anything imports Triton, so that the suite is the same on every machine.

`tokenlift selftest` is what tries a GPU.
"""

import os

os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", XFORMERS_ENABLE_TRITON="1")
