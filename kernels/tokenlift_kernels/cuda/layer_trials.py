"""The trials of experts and of the delta rule, in a model's shapes, against their references."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tokenlift_kernels.cuda import plain
from tokenlift_kernels.cuda.bench import Bench, coded_like, in_fp32
from tokenlift_kernels.cuda.device import Work
from tokenlift_kernels.cuda.matrix import Experts, stack_experts
from tokenlift_kernels.cuda.state import DeviceState
from tokenlift_kernels.cuda.step import PAGE_SIZE, Size, Step, new_step
from tokenlift_kernels.experts import Expert, Router, mix, route
from tokenlift_kernels.recurrent import Recurrent, StateCache
from tokenlift_kernels.reference import ReferenceOps, activate_expert
from tokenlift_kernels.shapes import NO_PAGE
from tokenlift_kernels.state import ForwardBatch
from tokenlift_kernels.weight_types import WeightType
from tokenlift_kernels.weights import Weights

ExpertsKernel = Callable[[Tensor, Tensor, Experts], Tensor]
RecurrentKernel = Callable[[Tensor, Recurrent, StateCache, Step], Tensor]

_PAGES = [[4, NO_PAGE, 0], [2], [1, 3]]
# Rows, starts and counts. The second step resumes within a page, after rejected drafts, and at the
# start of a page. The third reads the state that the second has stored there. The last one
# returns to the start of row 0, which padding must have left alone.
_RECURRENT_STEPS = [
    [(0, 0, 150), (1, 0, 4), (2, 0, 64)],
    [(2, 64, 2), (0, 150, 1), (1, 2, 5)],
    [(2, 66, 1), (0, 151, 20)],
    [(0, 2, 3)],
]


class LayerTrials(Bench):
    def experts(self, kernel: ExpertsKernel) -> None:
        """They are too large for the CPU's reference: the device runs that in fp32."""
        is_real = self._device.num_processors > 2  # more rows are too slow for the interpreter
        for kind in self._shape.expert_types:
            layer, hidden = self._random_experts(kind), self._shape.hidden_size
            for count in (2, 70, 2100) if is_real else (2, 21):
                self._try_experts(kernel, layer, *(self._random(count, hidden) for _ in range(2)))

    def recurrent(self, kernel: RecurrentKernel) -> None:
        """On shuffled pages, whose free slots hold NaN, as does the padding of each step."""
        seed = self._dice.get_state()
        layer = self._recurrent_weights(lambda values: values)
        self._dice.set_state(seed)
        there = self._recurrent_weights(self._constant)
        state = DeviceState(self._device, len(_PAGES), 3 * PAGE_SIZE, PAGE_SIZE)
        for row, pages in enumerate(_PAGES):
            state.write_pages(row, 0, pages)
        state.send_changes()
        exact = StateCache.zeros(layer.shape, 6, PAGE_SIZE, torch.float32)
        cache = StateCache.zeros(layer.shape, 6, PAGE_SIZE, self._dtype, self._device.torch_device)
        for tensor in cache:
            tensor.fill_(math.nan)
        for chunks in _RECURRENT_STEPS:
            batch = ForwardBatch((*chunk, 1) for chunk in chunks)
            x = self._random(batch.num_tokens, sum(layer.shape.parts))
            size = Size(batch.num_tokens + 2, batch.num_logits, is_of_a_graph=True)
            step = new_step(self._device, state, batch, size, plain.GatheredAttention())
            padded = self._there(functional.pad(x, (0, 0, 0, 2), value=math.nan))
            expected = ReferenceOps(state, batch).recurrent(x, layer, exact, 0)
            # In a few rows the state's terms nearly cancel, which leaves their rounding as it was.
            usual = float(expected.norm(dim=1).median())
            found = kernel(padded, there, cache, step)[:-2]
            self._compare("the output", found, expected, least_length=usual)

    def experts_work(self, kernel: ExpertsKernel, num_requests: int, count: int) -> Work:
        """A call to time, with `count` tokens of each request."""
        layer = self._random_experts(self._shape.expert_types[0])
        x = self._there(self._random(num_requests * count, self._shape.hidden_size))

        def work() -> None:
            kernel(x, x, layer)

        return work

    def recurrent_work(self, kernel: RecurrentKernel, num_requests: int, count: int) -> Work:
        """A call to time, with `count` tokens of each request, from the middle of a page on."""
        layer, start = self._recurrent_weights(self._constant), PAGE_SIZE // 2
        state = DeviceState(self._device, num_requests, start + count, PAGE_SIZE)
        for row in range(num_requests):
            state.write_pages(row, 0, [row])
        batch = ForwardBatch((row, start, count, 1) for row in range(num_requests))
        step = self._step(state, batch, plain.GatheredAttention())
        x = self._there(self._random(batch.num_tokens, sum(layer.shape.parts)))
        cache = StateCache.zeros(layer.shape, 1 + num_requests, PAGE_SIZE, self._dtype, x.device)

        def work() -> None:
            kernel(x, layer, cache, step)

        return work

    def _random_experts(self, kind: WeightType | None) -> Experts:
        shape, hidden = self._shape.experts, self._shape.hidden_size
        assert shape
        there, count = self._device.torch_device, shape.routing.num_experts
        random = self._random_there()

        def matrix(num_outputs: int, num_inputs: int, gain: float) -> Weights:
            weights = random(num_outputs, num_inputs).mul_(gain * num_inputs**-0.5)
            return coded_like(weights, kind)

        def expert() -> Expert:
            """Its gates are large enough to reach a clamp."""
            up, down = matrix(2 * shape.size, hidden, 4), matrix(hidden, shape.size, 1)
            biases = (random(2 * shape.size), random(hidden)) if shape.has_bias else ()
            return Expert(up, down, *biases)

        choice_bias = 0.1 * shape.routing.is_logistic * random(count)
        scorer = random(count, hidden) * hidden**-0.5
        router = Router(scorer, random(count) / 2, choice_bias, 1 + random(count).abs())
        return stack_experts(shape, router, (expert() for _ in range(count)), there, self._dtype)

    def _try_experts(
        self, kernel: ExpertsKernel, layer: Experts, x: Tensor, routed_by: Tensor
    ) -> None:
        """The kernel is captured on zeros. The last row holds NaN, as a graph's padding may."""
        inputs = self._there(torch.zeros(2, *x.shape))
        out = torch.empty_like(inputs[0])

        def work() -> None:
            out.copy_(kernel(inputs[0], inputs[1], layer))

        run = work if kernel is plain.experts else self._device.capture(work)
        inputs.copy_(torch.stack([x, routed_by]))[:, -1] = math.nan
        run()

        def exactly(expert: int, rows: Tensor) -> Tensor:
            up, down = (stack.matrix(expert, torch.float32) for stack in (layer.up, layer.down))
            return in_fp32(activate_expert(in_fp32(rows, up), layer.shape), down)

        rows, routed_by = inputs[:, :-1]
        expected = mix(rows, *route(routed_by, layer.router, layer.shape.routing), exactly)
        found = out[:-1].float().where(_is_clear(routed_by, layer)[:, None], expected)
        self._compare("the output", found, expected.cpu())

    def _constant(self, values: Tensor) -> Tensor:
        return self._there(values, torch.float32)


def _is_clear(routed_by: Tensor, layer: Experts) -> Tensor:
    """The rows whose choice of experts no rounding can change."""
    router, routing = layer.router, layer.shape.routing
    tilt = 1e-6 * torch.arange(routing.num_experts, device=routed_by.device)
    one, other = (
        route(routed_by, router._replace(choice_bias=bias), routing)[0].sort().values
        for bias in (router.choice_bias + tilt, router.choice_bias - tilt)
    )
    is_clear: Tensor = (one == other).all(1)
    return is_clear
