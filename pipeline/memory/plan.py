"""The mechanics of a stage. A plan never changes the maths: any two give the same gradient, to rounding."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Plan:
    packed: bool
    tokens_per_pass: int
    cells_per_pass: int
    """Rows times the longest row: the size of a pass's attention grid, or of a padded pass."""
    logit_rows: int
    """Positions whose logits exist at one time."""
    recomputed_layers: int = 0
    rollout_rows: int = 0
    """The most at a time. Long ones are fewer, as `cache_tokens` allows."""
    cache_tokens: int = 0
    prefill_tokens: int = 0
    """Like `tokens_per_pass`, beside the KV cache."""
    keeps_prompts: bool = False
    """Passes take the prompts first and then the replies, and learning goes on from the rollout's prefill."""
    folds_adapters: bool = False
    """An adapter is added to copies of the frozen matrices, where that is quicker than adding it to their outputs."""

    # What waits on the host, from the cheapest to the last resort.
    backbone_leaves: bool = False
    """While a separate reward model scores."""
    moments_on_host: bool = False
    embeddings_on_host: bool = False
    activations_on_host: bool = False
    streamed_layers: int = 0
