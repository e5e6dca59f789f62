import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda.stand_ins import without_a_gpu

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}  # the most for one block
KERNELS = {"_attend", "_merge", "_sample", "_add_and_norm", "_activate", "_rotate_and_store"}
KERNELS |= {"_norm_parts", "_multiply", "_sum_parts", "_widen", "score_blocks"}
KERNELS |= {"_route", "_sort", "_combine", "_convolve", "_delta_rule", "_gated_norm"}
if importlib.util.find_spec("xformers"):
    KERNELS |= {"_fwd_kernel_splitK", "_splitK_reduce"}


@without_a_gpu
@pytest.mark.timeout(900)
def test_every_launch_compiles_within_shared_memory_and_without_spills(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_all.py")]
    compilers = {
        sm: subprocess.Popen([*command, str(sm)], env=environment, stdout=subprocess.PIPE)
        for sm in SHARED_BYTES
    }
    outputs = {sm: compiler.communicate()[0] for sm, compiler in compilers.items()}
    for sm, output in outputs.items():
        launches = [json.loads(line) for line in output.splitlines()]
        assert compilers[sm].returncode == 0
        assert {(one["sm"], one["kernel"]) for one in launches} == {(sm, k) for k in KERNELS}
        assert [one for one in launches if one["spilled"] or one["shared"] > SHARED_BYTES[sm]] == []
        assert all(one["registers"] * one["threads"] <= 1 << 16 for one in launches)
