"""Routed experts: what a back end is given, and the op's reference in plain torch."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenlift_kernels.shapes import Clamp, Routing
from tokenlift_kernels.weights import Weights


class Router(NamedTuple):
    """Its vectors are in fp32, with a number for each expert."""

    weights: Tensor  # [experts, inputs]; scores are computed in fp32, since near ties are common
    bias: Tensor
    choice_bias: Tensor  # counts in choosing an expert, and not in weighing it
    scales: Tensor  # of each expert's weight, after normalizing


class Expert(NamedTuple):
    up: Weights  # its gates, then its values
    down: Weights
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


def route(x: Tensor, router: Router, routing: Routing) -> tuple[Tensor, Tensor]:
    """The experts that each row chooses, and their weights. Both are [rows, chosen]."""
    scores = functional.linear(x.float(), router.weights.float(), router.bias)
    shares = scores.sigmoid() if routing.is_logistic else scores.softmax(-1)
    merits = shares + router.choice_bias
    if routing.num_kept_groups < routing.num_groups:
        grouped = merits.unflatten(1, (routing.num_groups, -1))
        ranks = grouped.topk(2).values.sum(-1).argsort(descending=True).argsort()
        merits = grouped.where(ranks.unsqueeze(2) < routing.num_kept_groups, -math.inf).flatten(1)
    chosen = merits.topk(routing.num_chosen).indices
    weights = shares.gather(1, chosen)
    if routing.normalizes:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return chosen, weights * router.scales[chosen]


def mix(x: Tensor, chosen: Tensor, weights: Tensor, run: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Sums the chosen experts' outputs, in fp32. `run` applies one expert to some rows."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        rows, choices = (chosen == expert).nonzero(as_tuple=True)
        out.index_add_(0, rows, run(expert, x[rows]) * weights[rows, choices].unsqueeze(1))
    return out


def activate_clamped(x: Tensor, clamp: Clamp) -> Tensor:
    gates, values = x.chunk(2, dim=-1)
    gates = gates.clamp(max=clamp.limit)
    return gates * (clamp.slope * gates).sigmoid() * (values.clamp(-clamp.limit, clamp.limit) + 1)
