"""A server with known delays, on a clock that jumps whenever nothing is left to do."""

import asyncio
import json
import selectors
from dataclasses import dataclass, field

from aiohttp import web


class JumpingLoop(asyncio.SelectorEventLoop):
    """Work takes no time here, so a delay is measured exactly however busy the machine is."""

    def __init__(self):
        self.now = 1.0
        super().__init__(selector := selectors.DefaultSelector())
        wait = selector.select

        def select(timeout):
            if not (events := wait(timeout and 0.001)):
                self.now += timeout or 0
            return events

        selector.select = select

    def time(self):
        return self.now


def frame(value):
    return f"data: {json.dumps(value)}\n\n".encode()


@dataclass
class Mock:
    """A word is a token. `fault` picks, from a request's number and body, how that one goes."""

    first_s: float = 0.2
    gap_s: float = 0.03
    num_rows: int = 1000
    template_tokens: int = 0
    has_usage: bool = True
    keys: tuple = ()
    slow_start_s: tuple = ()
    fault: object = lambda number, body: None
    answer: object = lambda prompt: "word"
    logprob: float | None = None
    redirect: object = None
    seen: list = field(default_factory=list)

    def app(self):
        self._rows, app = asyncio.Semaphore(self.num_rows), web.Application()
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._complete)
        return app

    async def _complete(self, request):
        body, key = await request.json(), request.headers.get("Authorization", "")[7:]
        prompt = body.get("prompt") or body["messages"][0]["content"]
        number, length = len(self.seen), len(prompt.split()) + self.template_tokens
        self.seen.append({**body, "text": prompt, "key": key, "cookies": dict(request.cookies)})
        if isinstance(self.redirect, Mock):
            raise web.HTTPTemporaryRedirect(self.redirect.url + request.path)
        if self.keys and key not in self.keys:
            return web.json_response({"error": {"message": f"{key} is no key"}}, status=401)
        if body.get("echo"):
            scores = self.logprob and {"token_logprobs": [None, *[self.logprob] * (length - 1), -9]}
            usage = {"prompt_tokens": length}
            return web.json_response({"choices": [{"logprobs": scores}], "usage": usage})
        if isinstance(fault := self.fault(number, body), int):
            return web.json_response({"error": {"message": "<b>no</b>"}}, status=fault)
        (response := web.StreamResponse()).set_cookie("session", key)
        await response.prepare(request)
        if "messages" in body:
            await response.write(frame({"choices": [{"delta": {"role": "assistant"}}]}))
        async with self._rows:
            await asyncio.sleep(self.first_s + sum(self.slow_start_s[number : number + 1]))
            for index in range(body["max_tokens"]):
                await asyncio.sleep(self.gap_s if index else 0)
                text = " " + (self.answer(prompt) if index == 0 else "word")
                choice = {"delta": {"content": text}} if "messages" in body else {"text": text}
                await response.write(frame({"choices": [choice]}))
                if fault is not None:
                    await response.write(fault)
                    return response
        await response.write(frame({"choices": [{"finish_reason": "length"}]}))
        if self.has_usage:
            usage = {"prompt_tokens": length, "completion_tokens": body["max_tokens"]}
            await response.write(frame({"choices": [], "usage": usage}))
        await response.write(b"data: [DONE]\n\n")
        return response
