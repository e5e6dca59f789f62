"""The sizes and options of experts and recurrent layers. Specs and policy use them too."""

from typing import NamedTuple

NO_PAGE = -1  # in a page table
MAX_EXPERTS = 1024
MAX_STATE_SIZE = 128  # of a recurrent layer's keys and values


class Routing(NamedTuple):
    """How a token's scores, one for each expert, choose experts and weigh their outputs."""

    num_experts: int
    num_chosen: int
    is_logistic: bool = False  # each score goes through a sigmoid, and not all through a softmax
    normalizes: bool = True  # the chosen experts' weights are divided by their sum
    # The experts form equal groups. Only the groups whose best two are best may be chosen from.
    num_groups: int = 1
    num_kept_groups: int = 1


class Clamp(NamedTuple):
    """gpt-oss's activation: `gate * sigmoid(slope * gate) * (value + 1)`.

    First the gate is limited from above, and the value on both sides.
    """

    limit: float
    slope: float


class ExpertsShape(NamedTuple):
    """Each expert is a gated feed-forward of `size` units."""

    routing: Routing
    size: int
    gelu: bool = False
    clamp: Clamp | None = None
    has_bias: bool = False


class RecurrentShape(NamedTuple):
    """A gated delta rule. Each value head has a state of [key_size, value_size]."""

    num_key_heads: int  # each serves an equal run of value heads
    num_value_heads: int
    key_size: int
    value_size: int
    conv_width: int  # the tokens that its convolution sees

    @property
    def parts(self) -> tuple[int, ...]:
        """The columns of its input: queries, keys, values, output gates, strengths and decays."""
        keys, values = self.num_key_heads * self.key_size, self.num_value_heads * self.value_size
        return keys, keys, values, values, self.num_value_heads, self.num_value_heads

    @property
    def num_channels(self) -> int:
        """The leading columns, which go through the convolution."""
        return sum(self.parts[:3])

    @property
    def num_state_values(self) -> int:
        return self.num_value_heads * self.key_size * self.value_size

    def bytes_per_state(self, bytes_per_value: int) -> int:
        """What a page holds of the tokens before it. `recurrent.py` describes a page."""
        earlier_inputs = (self.conv_width - 1) * self.num_channels
        return 4 * self.num_state_values + bytes_per_value * earlier_inputs

    def bytes_per_token(self, bytes_per_value: int) -> int:
        """What a page holds for each of its own tokens."""
        logged = self.num_channels + self.num_value_heads * (self.key_size + self.value_size)
        return bytes_per_value * logged + 4 * self.num_value_heads
