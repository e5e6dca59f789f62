"""The real HTTP application and engine in one process, without Ray between them."""

import asyncio
import contextlib
import socket
import threading
import time
from dataclasses import replace

import pytest
import uvicorn

from tests import templates, tiny
from tests.client import Client, eventually
from tokenlift.api.app import create_app
from tokenlift.api.closing import Closing
from tokenlift.config.resolve import resolve_config
from tokenlift.config.settings import parse_settings
from tokenlift.deployments.response_store import ResponseStore, ResponseStoreClient
from tokenlift.engine.loop import EngineLoop
from tokenlift.engine.start import start_engine
from tokenlift.frontend.served import ServedModel
from tokenlift.protocol.scheduling import ClusterStatus, Report
from tokenlift.telemetry.monitor import Monitor
from tokenlift.telemetry.store import Snapshotter
from tokenlift_kernels.cpu import CpuBackend


class LocalDecoders:
    def __init__(self, config):
        self.engine = start_engine(config, CpuBackend(1, multiplies_in_int16=True))
        self.requests = []
        self.is_saturated = False
        self.before_admission = self.before_start = lambda: asyncio.sleep(0)
        self._inboxes, self._snapshotter = (
            {},
            Snapshotter(self.engine.metrics.counts, config.served_name),
        )
        self.loop = EngineLoop(self.engine, self._publish, pytest.fail)

    def _publish(self, update):
        for progress in update.progress:
            if deliver := self._inboxes.get(progress.request_id):
                deliver(progress)

    async def check_ready(self):
        await self.before_admission()

    async def status(self, snapshots, versions):
        snapshot = self._snapshotter.snapshot(time.monotonic())
        return ClusterStatus(0, (Report("local", self.engine.load()),), snapshots=[snapshot])

    async def timelines(self):
        return {"local": self.engine.timelines()}

    async def run(self, request, admitted, take):
        await self.before_admission()
        request = admitted(self.is_saturated and request.may_degrade)
        await self.before_start()
        inbox, loop = asyncio.Queue(), asyncio.get_running_loop()
        self._inboxes[request.id] = lambda item: loop.call_soon_threadsafe(inbox.put_nowait, item)
        self.requests.append(replace(request, prompt=list(request.prompt)))
        self.loop.submit(request)
        try:
            output = []
            while True:
                progress = await inbox.get()
                output += progress.tokens
                if progress.finish == "requeued":
                    self.loop.submit(replace(request, output=tuple(output)))
                elif take(progress):
                    return
        finally:
            del self._inboxes[request.id]
            self.loop.cancel(request.id)


class LocalServer(Client):
    def __init__(self, port, config):
        super().__init__(port)
        self.config, self.decoders = config, LocalDecoders(config)
        self.store = ResponseStore(config.settings.stored_responses)
        self.responses = ResponseStoreClient(self.ask_store)
        self.closing, self.request_stats = Closing(), []
        self.monitor = Monitor(
            config.settings, config.served_name, [lambda r, _: self.request_stats.append(r)]
        )

    async def ask_store(self, topic, *args):
        return self.store.answers[topic](*args)

    @property
    def last_request(self):
        return self.decoders.requests[-1]

    @property
    def last_prompt(self):
        return self.call("/detokenize", {"tokens": self.last_request.prompt}).json["prompt"]

    def wait_until_idle(self):
        engine = self.decoders.engine
        eventually(lambda: not self.decoders._inboxes and not engine.has_work)
        assert engine.load().num_free_tokens == self.config.num_pages * self.config.page_size


@contextlib.contextmanager
def serving(folder, model=None, **settings):
    config = resolve_config(
        parse_settings({"model": {"id": str(folder), **(model or {})}, **settings})
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)  # a stalled reader shows
        local = LocalServer(listener.getsockname()[1], config)
        app = local.app = create_app(
            ServedModel(config), local.decoders, local.responses, local.closing, local.monitor
        )
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        local.loop = asyncio.new_event_loop()
        work = server.serve([listener])
        thread = threading.Thread(target=local.loop.run_until_complete, args=(work,), daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started)
            yield local
            local.wait_until_idle()  # whatever a test did, every page and batch row is free again
        finally:
            server.should_exit = True
            thread.join()
            local.loop.close()
            local.decoders.loop.stop()


@pytest.fixture(scope="module")
def server(tiny_model):
    with serving(tiny_model, {"served_name": "tiny", "aliases": ["gpt-4o"]}) as local:
        yield local


@pytest.fixture(scope="session")
def hermes(tmp_path_factory):
    """Its template has thinking, a switch for that, and tools."""
    source = templates.SOURCES["hermes"].replace("closes", "enable_thinking is false")
    source = source.replace("'</think>\n\n' if", "'<think></think>\n' if")
    tokenizer = templates.tokenizer_of("hermes", source)
    folder = tiny.save_model(
        tmp_path_factory.mktemp("hermes"), tokenizer, max_position_embeddings=4096
    )
    with serving(folder, {"served_name": "tiny"}) as local:
        yield local


@pytest.fixture
def make_server(tiny_model):
    with contextlib.ExitStack() as stack:
        yield lambda folder=tiny_model, **settings: stack.enter_context(serving(folder, **settings))
