"""Turns a model's ops into native programs: one for a whole pass, unless torch has a part in it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenlift_kernels._native import Cache, Experts, Matrix, Program, States
from tokenlift_kernels.ops import Forward, Shape
from tokenlift_kernels.recurrent import Recurrent
from tokenlift_kernels.reference import ReferenceOps
from tokenlift_kernels.row_ops import RowOp
from tokenlift_kernels.state import ForwardBatch, State

Floats = NDArray[np.float32]
_WIDEST_PANEL = 32


class NewBuffer(Protocol):
    def __call__(self, width: int, rows_per_token: int = 1) -> Floats: ...


class _Rows:
    """A buffer on loan. Once the model drops it, later ops reuse it, so few buffers stay hot."""

    def __init__(self, array: Floats, free: list[Floats]) -> None:
        self.array = array
        self.width: int = array.shape[1]
        self._free = free

    def __del__(self) -> None:
        self._free.append(self.array)


class Recorder:
    """The Ops. Each `call` ends a program, and begins the next."""

    def __init__(
        self,
        forward: Forward,
        state: State,
        new_program: Callable[[], Program],
        new_buffer: NewBuffer,
    ) -> None:
        self._state, self._new_program, self._new_buffer = state, new_program, new_buffer
        self._free_by_size: dict[tuple[int, int, int], list[Floats]] = defaultdict(list)
        self._stages: list[Callable[[ForwardBatch], None]] = []
        self._has_selected = False
        self.last_program = new_program()
        self.output: Floats = forward(self).array

    def run_to_last_program(self, batch: ForwardBatch) -> None:
        for stage in self._stages:
            stage(batch)

    def embed(self, table: Matrix, scale: float = 1.0, positions: Matrix | None = None) -> _Rows:
        out = self._rows(table.num_inputs)
        self.last_program.embed(out.array, table, scale)
        if positions:
            self.last_program.add_positions(out.array, positions)
        return out

    def rms_norm(self, x: _Rows, weight: Tensor, epsilon: float) -> _Rows:
        out = self._rows(x.width)
        self.last_program.rms_norm(out.array, x.array, weight.numpy(), epsilon)
        return out

    def layer_norm(self, x: _Rows, weight: Tensor, bias: Tensor, epsilon: float) -> _Rows:
        out = self._rows(x.width)
        self.last_program.layer_norm(out.array, x.array, weight.numpy(), bias.numpy(), epsilon)
        return out

    def apply(self, op: RowOp, x: _Rows) -> _Rows:
        fields = vars(op).values()
        table = next((one.numpy() for one in fields if isinstance(one, Tensor)), None)
        numbers = [float(one) for one in fields if not isinstance(one, Tensor)]
        self.last_program.apply(op.name, x.array, table, numbers)
        return x

    def linear(
        self, x: _Rows, weights: Matrix | list[Matrix], add_to: _Rows | None = None
    ) -> _Rows:
        if not isinstance(weights, list):
            out = add_to or self._rows(weights.num_outputs)
            self._multiply(out.array, x, weights, add_to is not None)
            return out
        assert add_to is None
        # A part writes up to a panel past its end, where the next part then writes.
        out, first = self._rows(sum(one.num_outputs for one in weights), num_spare=_WIDEST_PANEL), 0
        for part in weights:
            self._multiply(
                out.array[:, first : (first := first + part.num_outputs)], x, part, False
            )
        return out

    def logits(self, x: _Rows, head: Matrix) -> _Rows:
        return self.linear(x, head.with_fine_inputs())

    def _multiply(self, out: Floats, x: _Rows, weights: Matrix, adds: bool) -> None:
        scratch = self._rows(weights.scratch_width) if weights.scratch_width else None
        room = scratch.array if scratch else None
        self.last_program.linear(out, x.array, room, weights, adds)

    def add(self, x: _Rows, add_to: _Rows) -> _Rows:
        self.last_program.add(add_to.array, x.array)
        return add_to

    def multiply(
        self, x: _Rows, factors: _Rows, first_column: int = 0, is_logistic: bool = False
    ) -> _Rows:
        self.last_program.multiply(x.array, factors.array, first_column, is_logistic)
        return x

    def experts(self, x: _Rows, routed_by: _Rows, experts: Experts) -> _Rows:
        out, scores = self._rows(x.width), self.linear(routed_by, experts.router)
        room = [self._rows(width, experts.num_chosen) for width in experts.room_widths]
        arrays = [one.array for one in room]
        self.last_program.experts(out.array, x.array, scores.array, arrays, experts)
        return out

    def recurrent(self, x: _Rows, layer: Recurrent, cache: States, group: int) -> _Rows:
        out, mixed = self._rows(layer.shape.parts[2]), self._rows(layer.shape.num_channels)
        vectors = [one.numpy().ravel() for one in layer if isinstance(one, Tensor)]
        pages = self._state.page_tables[group]
        self.last_program.recurrent(
            out.array, x.array, mixed.array, vectors, layer.epsilon, cache, pages
        )
        return out

    def attention(
        self,
        qkv: _Rows,
        cos_sin: Tensor,
        cache: Cache,
        window: int = 0,
        softcap: float = 0.0,
        group: int = 0,
        sinks: Tensor | None = None,
        stores: bool = True,
    ) -> _Rows:
        out = self._rows(qkv.width - 2 * cache.width if stores else qkv.width)
        pages = self._state.page_tables[group]
        options = window, softcap, None if sinks is None else sinks.numpy(), stores
        self.last_program.attention(out.array, qkv.array, cos_sin.numpy(), cache, pages, *options)
        return out

    def select_logit_rows(self, x: _Rows) -> _Rows:
        out, self._has_selected = self._rows(x.width), True
        self.last_program.select_logit_rows(out.array, x.array)
        return out

    def call(
        self, function: Callable[[Tensor], Tensor], x: _Rows, width: int | None = None
    ) -> _Rows:
        out = self._rows(width) if width else x
        source, target = torch.from_numpy(x.array), torch.from_numpy(out.array)
        program, state, has_selected = self.last_program, self._state, self._has_selected

        def stage(batch: ForwardBatch) -> None:
            num_logits = program.run(batch.table, state.abandon, None)
            state.check_not_abandoned()
            if count := num_logits if has_selected else batch.num_tokens:
                target[:count] = function(source[:count])

        self._stages.append(stage)
        self.last_program = self._new_program()
        return out

    def _rows(self, width: int, rows_per_token: int = 1, num_spare: int = 0) -> _Rows:
        if not (free := self._free_by_size[width, rows_per_token, num_spare]):
            free.append(self._new_buffer(width + num_spare, rows_per_token)[:, :width])
        return _Rows(free.pop(), free)


class Eager:
    """The EagerOps, with a program for each layer's attention."""

    def __init__(
        self,
        forward: Forward,
        state: State,
        new_program: Callable[[], Program],
        new_buffer: NewBuffer,
        shape: Shape,
    ) -> None:
        self._forward, self._state, self._new_program = forward, state, new_program
        self._programs: dict[Cache, Program] = {}
        self._qkv = new_buffer((shape.num_heads + 2 * shape.num_kv_heads) * shape.head_size)
        self._attended = new_buffer(shape.num_heads * shape.head_size)
        self.last_program, self.output = new_program(), new_buffer(shape.vocab_size)

    def run_to_last_program(self, batch: ForwardBatch) -> None:
        self._batch = batch
        if len(batch):
            logits = self._forward(self)
            torch.from_numpy(self.output)[: len(logits)] = logits

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return ReferenceOps(self._state, self._batch).inputs()

    def attention(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        cache: Cache,
        window: int = 0,
        softcap: float = 0.0,
        group: int = 0,
        sinks: Tensor | None = None,
        stores: bool = True,
    ) -> Tensor:
        if not (program := self._programs.get(cache)):
            program = self._programs[cache] = self._new_program()
            pages = self._state.page_tables[group]
            options = window, softcap, None if sinks is None else sinks.numpy(), stores
            program.attention(self._attended, self._qkv, cos_sin.numpy(), cache, pages, *options)
        torch.from_numpy(self._qkv)[: len(qkv)] = qkv
        program.run(self._batch.table, self._state.abandon, None)
        self._state.check_not_abandoned()
        return torch.from_numpy(self._attended)[: len(qkv)].clone()
