"""Where a checkpoint's packed weights are kept between starts, and what makes them stale."""

import hashlib
import os
from importlib.metadata import version
from pathlib import Path

import tokenlift.models
import tokenlift_kernels
from tokenlift.config.engine_config import EngineConfig
from tokenlift.models.checkpoint.base import Checkpoint


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


# Taken at import, so that an upgrade during a long download can't stamp the old code's results.
_CODE_DIGEST = _digest(
    *(
        hashlib.sha256(source.read_bytes()).digest()
        for file in (tokenlift.models.__file__, tokenlift_kernels.__file__)
        for source in sorted(Path(file).parent.rglob("*.py"))
    )
)


def packed_path(
    config: EngineConfig, checkpoint: Checkpoint, rank: int = 0, num_shards: int = 1
) -> Path | None:
    """The name has no stamp, so a file for changed weights or code replaces the stale one."""
    if not config.packed_weights_folder or checkpoint.spec.why_fallback:
        return None
    files = [file.absolute() for file in checkpoint.weight_files()]
    name = _digest(files, checkpoint.spec, rank, num_shards)[:24]
    return config.packed_weights_folder / f"{name}.packed"


def stamp_of(config: EngineConfig, checkpoint: Checkpoint) -> str:
    """Changes with the weights' files, the sizes of the tables, and the code that reads and packs.

    A local checkpoint's identity only samples its files, so their times of change count too.
    """
    stats = [file.stat() for file in checkpoint.weight_files()]
    files = [(one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in stats]
    num_positions = config.max_context if checkpoint.spec.position_embedding else None
    sizes = config.model.vocab_size, num_positions
    code = _CODE_DIGEST, version("gguf")  # that library widens the types that have no kernel
    return _digest(checkpoint.identity, checkpoint.spec, files, sizes, code)


def files_to_load(config: EngineConfig, num_shards: int) -> list[Path]:
    """The large files that a Decoder is likely to read as it starts, in that order."""
    files = []
    for checkpoint, count in [(config.checkpoint, num_shards), (config.draft_checkpoint, 1)]:
        if checkpoint:
            paths = (packed_path(config, checkpoint, rank, count) for rank in range(count))
            saved = [one for one in paths if one and os.access(one, os.R_OK)]
            files += saved or checkpoint.weight_files()
    return files
