"""What the planner needs to know of a job's models and data. It takes a subprocess to learn, and is small to keep."""

from dataclasses import dataclass, field
from functools import cached_property

NF4_BYTES = 0.5
NF4_SCALE_BYTES = 1 / 64 + 4 / (64 * 256)
"""A weight's share of its block's 8-bit scale, and of that scale's own scale."""


@dataclass(frozen=True, kw_only=True)
class Shape:
    family: str
    layers: int
    hidden: int
    heads: int
    head_width: int
    kv_heads: int
    vocabulary: int
    positions: int | None
    projections: tuple[tuple[int, int], ...]
    """Inputs and outputs of one layer's linear maps."""
    parameters: int
    embedding_parameters: int
    output_parameters: int
    """Of the output layer, or 0 if it is tied to the embeddings or absent."""
    stored_bytes: int
    """Of one weight in the checkpoint."""
    packable: bool

    @cached_property
    def layer_width(self) -> int:
        return sum(inputs + outputs for inputs, outputs in self.projections)

    @cached_property
    def layer_parameters(self) -> int:
        return sum(inputs * outputs for inputs, outputs in self.projections)

    @cached_property
    def largest_matrix(self) -> int:
        return max((inputs * outputs for inputs, outputs in self.projections), default=0)

    def adapter_parameters(self, rank: int) -> int:
        return self.layers * self.layer_width * rank

    def weight_bytes(self, number_bytes: int, *, quantized: bool) -> int:
        linear = self.layers * self.layer_parameters
        each = NF4_BYTES + NF4_SCALE_BYTES if quantized else number_bytes
        return int(linear * each) + (self.parameters - linear) * number_bytes


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """A stage's examples, in tokens. For PPO they include the longest reply allowed."""

    examples: int
    longest_row: int
    largest_example: int
    """With a prompt that its rows share counted once."""
    mean_example: float
    most_read: int
    """Positions of one example whose states a loss reads."""


@dataclass(frozen=True, kw_only=True)
class Facts:
    shapes: dict[str, Shape]
    """For each of `Job.model_names()`."""
    lengths: dict[int, Lengths] = field(default_factory=dict)
    """By stage index. For a stage that has none, every row is taken to have `max_length` tokens."""
    rows: dict[str, int] = field(default_factory=dict)
    """By dataset name: what tells the steps of a stage that has no lengths."""
