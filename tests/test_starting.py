import subprocess
import sys

import pytest

from tokenlift.models.checkpoint.find import find_checkpoint

MIB = 1 << 20
# In a process of its own, where nothing else reads.
COUNT_READS = """
import pathlib, psutil, sys
from tokenlift.starting import read_ahead
before = psutil.Process().io_counters().read_chars
read_ahead([pathlib.Path(name) for name in sys.argv[2:]], int(sys.argv[1])).join()
print(psutil.Process().io_counters().read_chars - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux counts reads from its cache.")
@pytest.mark.parametrize(("available", "expected"), [(100, 11), (10, 5)])
def test_files_are_read_ahead_up_to_half_of_the_memory(tmp_path, available, expected):
    files = [tmp_path / name for name in ("first", "missing", "last")]
    files[0].write_bytes(bytes(3 * MIB))
    files[2].write_bytes(bytes(8 * MIB))
    command = [sys.executable, "-c", COUNT_READS, str(available * MIB), *files]
    assert int(subprocess.check_output(command)) // MIB == expected


def test_a_checkpoint_names_the_files_to_read_ahead(tiny_model):
    assert find_checkpoint(str(tiny_model)).weight_files() == [tiny_model / "model.safetensors"]
