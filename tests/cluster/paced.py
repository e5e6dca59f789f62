"""The application with a slow and fallible device: `import_path: tests.cluster.paced:build`."""

import os
import threading
import time
from pathlib import Path

from tokenlift.deployments.application import build_application
from tokenlift.deployments.decoder import Decoder

STEP_S, TOKEN_S = float(os.getenv("STEP_S", "0.02")), float(os.getenv("TOKEN_S", "0.0002"))
# A prompt that starts with one of these kills each Decoder that prefills it, or hangs the first.
KILLS, HANGS = [301, 302, 303], [304, 305, 306]
KILLS_LATER = [307, 308, 309]  # at its position 40


class PacedDecoder(Decoder):
    def make_backend(self, config):
        if (Path.home() / "no start").exists():
            raise RuntimeError("the device is on fire")
        if (Path.home() / "killed at start").exists():
            os._exit(9)
        backend = super().make_backend(config)
        record = backend.record

        def record_paced(forward, state, *sizes):
            run = record(forward, state, *sizes)

            def paced(batch):
                starts = state.tokens[batch.rows, :3].tolist()
                if KILLS in starts:
                    os._exit(9)
                ends = (batch.starts + batch.counts).tolist()
                if any(s == KILLS_LATER and end > 40 for s, end in zip(starts, ends, strict=True)):
                    os._exit(9)
                if HANGS in starts and not (marker := Path.home() / "has hung").exists():
                    marker.touch()
                    threading.Event().wait()
                time.sleep(STEP_S + TOKEN_S * batch.num_tokens)
                return run(batch)

            return paced

        backend.record = record_paced
        return backend


def build(args):
    return build_application(args, PacedDecoder)
