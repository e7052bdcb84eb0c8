"""The policy's prefill with its graph, so that learning from the rollout has only the replies left to compute.

With long prompts and short replies, that saves most of a pass. It costs the activations of every prompt at once.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from onecard.pipeline.data.tokens import Ids, Tokens
from onecard.pipeline.model.attention import LayerCache
from onecard.pipeline.model.backbone import Backbone
from onecard.pipeline.model.roles import Role


class KeptPrompts:
    def __init__(self, backbone: Backbone, policy: Role, prompts: Sequence[Ids]) -> None:
        self._backbone, self._policy = backbone, policy
        passes = backbone.passes([[Tokens.read_at_end(prompt)] for prompt in prompts])
        self._passes = deque(
            (episodes, backbone.caches(policy, [row.ids for row in rows])) for episodes, rows in passes
        )

    def copy_out(self, episodes: list[int], slots: list[int], store: Callable[[Tensor, int, LayerCache], None]) -> None:
        """Each episode's keys and values into its slot, a layer at a time."""
        put, slot_of = self._backbone.device.indices, dict(zip(episodes, slots, strict=True))
        for own, caches in self._passes:
            if lines := [line for line, episode in enumerate(own) if episode in slot_of]:
                into = put([slot_of[own[line]] for line in lines])
                for layer, cache in enumerate(caches):
                    store(into, layer, LayerCache(cache.keys[lines], cache.values[lines]))

    def finish(self, actions: Sequence[Tokens]) -> Iterator[tuple[list[int], Tensor]]:
        """Each pass's episodes, and the policy's states at their actions. A graph serves once, so each is let go."""
        while self._passes:
            episodes, caches = self._passes.popleft()
            yield episodes, self._backbone.states_after(self._policy, [actions[each] for each in episodes], caches)
