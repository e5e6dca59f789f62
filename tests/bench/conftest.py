import asyncio
import contextlib
import itertools
import json
from types import SimpleNamespace

import pytest
from aiohttp import web

from tests.bench.mock import JumpingLoop
from tokenlift.bench import client, driver, target
from tokenlift.cli import bench as commands
from tokenlift.cli.main import main


@contextlib.asynccontextmanager
async def listening(mock):
    runner = web.AppRunner(mock.app(), handler_cancellation=True, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@pytest.fixture
def bench(monkeypatch, tmp_path, capsys):
    """Runs `tokenlift bench` against mocks. A sweep's mock is made from each point's settings."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TOKENLIFT_API_KEY", raising=False)
    numbers = itertools.count()

    def run(mocks, line, out=None):
        loop, folder = JumpingLoop(), out or tmp_path / f"out{next(numbers)}"
        for module in (client, driver, target):
            monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=loop.time))
        words, stack = [*line.split(), "--out", str(folder)], contextlib.AsyncExitStack()
        with asyncio.Runner(loop_factory=lambda: loop) as runner, monkeypatch.context() as patch:
            patch.setattr(asyncio, "run", runner.run)
            if callable(mocks):
                patch.setattr(commands, "Launcher", lambda *_: lambda args: listening(mocks(args)))
            else:
                for mock in mocks if isinstance(mocks, list) else [mocks]:
                    if isinstance(mock, str):  # flags that follow a --url
                        words += mock.split()
                    else:
                        mock.url = runner.run(stack.enter_async_context(listening(mock)))
                        words += ["--url", mock.url]
            try:
                status = main(["bench", *words])
            except SystemExit as stop:
                status = stop.code
            runner.run(stack.aclose())
        out, err = capsys.readouterr()
        files = sorted(file for file in folder.rglob("record.json") if file.exists())
        records = [json.loads(file.read_text()) for file in files]
        record = records[0] if records else None
        return SimpleNamespace(
            status=status, out=out, err=err, folder=folder, record=record, records=records
        )

    return run
