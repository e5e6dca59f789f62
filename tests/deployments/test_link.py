"""Links over real sockets, with no Ray."""

import asyncio
import contextlib
import pickle
import shutil
import struct
import subprocess
from dataclasses import replace

import pytest

from tests.generate import request
from tokenlift.deployments import link as links
from tokenlift.deployments.decoder_client import Attempt, DecoderClient, Ending
from tokenlift.deployments.link import Listener, connect
from tokenlift.deployments.messages import Cancel, Whereabouts
from tokenlift.protocol.request import Progress


async def listening(receive):
    """`receive` gets the link and the message."""
    listener = Listener(lambda link: link.read(lambda message: receive(link, message)), 60)
    await listener.start("127.0.0.1")
    return listener


async def echoed(address, messages):
    link, heard = await connect(address, 60), []

    def hear(message):
        heard.append(message)
        if len(heard) == len(messages):
            link.close("is done")

    for message in messages:
        link.send(message)
    await link.read(hear)
    return heard


def echo(link, message):
    link.send(message)


def test_the_messages_of_one_turn_arrive_in_order_as_one_batch(monkeypatch):
    batches, loads = [], pickle.loads
    monkeypatch.setattr(pickle, "loads", lambda data: batches.append(loads(data)) or batches[-1])
    messages = [*range(1000), b"x" * (8 << 20)]

    async def main():
        listener = await listening(echo)
        return await echoed(listener.address, messages)

    assert asyncio.run(main()) == messages
    assert [batch for batch in batches if batch] == [messages] * 2


def test_a_link_is_behind_only_while_batches_have_piled_up():
    heard = asyncio.Queue()

    async def main():
        listener = await listening(lambda link, _: heard.put_nowait(link.is_behind))
        link, flags = await connect(listener.address, 60), []
        for num_batches in (1, 3, 1):
            for _ in range(num_batches):
                link.send("token")
                link.flush()
            flags += [await heard.get() for _ in range(num_batches)]
        return flags

    assert asyncio.run(main()) == [False, True, True, True, False]


def test_a_caller_without_the_key_is_not_listened_to():
    heard, data = [], pickle.dumps(["hello"])

    async def main():
        listener = await listening(lambda link, message: heard.append(message))
        reader, writer = await asyncio.open_connection("127.0.0.1", listener.address.port)
        writer.write(bytes(32) + struct.pack("!I", len(data)) + data)
        with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
            assert await reader.read() == b""

    asyncio.run(main())
    assert heard == []


def test_a_stranger_who_has_taken_the_port_is_told_nothing_but_the_callers_key():
    async def main():
        address, heard = (await listening(echo)).address, asyncio.Future()

        async def pretend(reader, writer):
            writer.write(key := await reader.readexactly(32))
            with contextlib.suppress(ConnectionResetError):
                key += await reader.read()
            writer.close()
            heard.set_result(key)

        stranger = await asyncio.start_server(pretend, "127.0.0.1", 0)
        with pytest.raises(ConnectionRefusedError, match="did not show its key"):
            await connect(replace(address, port=stranger.sockets[0].getsockname()[1]), 60)
        assert await heard == address.caller_key
        assert address.caller_key.hex() not in repr(address) and "key" not in repr(address)

    asyncio.run(main())


def test_an_idle_link_stays_open_and_a_silent_one_closes(monkeypatch):
    monkeypatch.setattr(links, "HEARTBEAT_S", 0.01)

    async def main():
        peers = []
        listener = await listening(lambda link, message: peers.append(link))
        link = await connect(listener.address, silence_s=0.1)
        link.send("hello")
        reading = asyncio.create_task(link.read(pytest.fail))
        await asyncio.sleep(0.5)
        assert not link.ending
        peers[0]._heartbeat.cancel()
        await reading
        assert "silent" in link.ending

    asyncio.run(main())


@pytest.mark.skipif(not shutil.which("openssl"), reason="makes a certificate")
def test_links_use_rays_certificates_where_ray_does(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    command = "openssl req -x509 -nodes -newkey ed25519 -subj /CN=ray -addext"
    files = "-keyout", key, "-out", certificate
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1", *files], check=True)
    values = {"SERVER_KEY": key, "SERVER_CERT": certificate, "CA_CERT": certificate}
    for name, value in values.items():
        monkeypatch.setenv(f"RAY_TLS_{name}", str(value))

    async def main():
        monkeypatch.setenv("RAY_USE_TLS", "1")
        listener = await listening(echo)
        assert await echoed(listener.address, ["secret"]) == ["secret"]
        monkeypatch.setenv("RAY_USE_TLS", "0")
        with pytest.raises(OSError):
            await connect(listener.address, 60)

    asyncio.run(main())


def run_on_a_decoder_that_sends(*script):
    """Each entry is an offset and its tokens. Returns the outcome, what was taken, and cancels."""
    taken, cancels = [], []

    def decode(link, message):
        if isinstance(message, Cancel):
            cancels.append(message.request_id)
            link.close("is done")
            return
        for offset, tokens in script:
            link.send(Progress(message.id, tokens, offset=offset))

    def take(progress, is_behind):
        taken.extend(progress.tokens)
        return 99 in taken

    async def main():
        listener = await listening(decode)
        whereabouts = Whereabouts("decoder", listener.address, 0)
        client = DecoderClient(lambda: asyncio.sleep(0, whereabouts), 60, pytest.fail)
        resumed = replace(request("it", [1], 9), output=[7])
        running = client.run(Attempt(resumed, take))
        (outcome,) = await asyncio.gather(running, return_exceptions=True)
        await client._task
        return outcome

    return asyncio.run(main()), taken, cancels


def test_a_repeated_token_is_dropped():
    script = (0, [7]), (1, [8, 9]), (2, [9]), (3, [99])
    assert run_on_a_decoder_that_sends(*script) == (Ending.FINISHED, [8, 9, 99], ["it"])


def test_a_gap_in_the_tokens_fails_the_request():
    outcome, taken, cancels = run_on_a_decoder_that_sends((1, [8]), (3, [99]))
    assert (str(outcome), taken, cancels) == ("Got token 3, and expected 2", [8], ["it"])


@pytest.mark.parametrize("is_node_up", [True, False])
def test_a_lost_node_is_told_from_a_lost_process(is_node_up):
    async def main():
        node = await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", 0)
        listener = await listening(lambda link, message: link.close("dies"))
        whereabouts = Whereabouts("decoder", listener.address, node.sockets[0].getsockname()[1])
        client = DecoderClient(lambda: asyncio.sleep(0, whereabouts), 60, pytest.fail)
        assert await client.run(Attempt(request("it", [1], 9), pytest.fail)) is Ending.LOST
        if not is_node_up:
            node.close()
        return await client.has_lost_its_node()

    assert asyncio.run(main()) is not is_node_up
