"""From prompts to episodes, by whichever engine the plan allows."""

from collections.abc import Sequence

from onecard.pipeline.data.examples import Example
from onecard.pipeline.model.backbone import Backbone
from onecard.pipeline.model.engine import Engine, Sampler
from onecard.pipeline.model.kept_prompts import KeptPrompts
from onecard.pipeline.model.padded_engine import PaddedEngine
from onecard.pipeline.model.roles import Head, Role
from onecard.pipeline.model.sampling import Sampling
from onecard.pipeline.stages.episodes import Episode, episodes_of

EVALUATION_STEP = 0
"""Keys the evaluations' noise, so that they differ by the policy alone."""


class Rollouts:
    def __init__(self, backbone: Backbone, sampling: Sampling, seed: int) -> None:
        self._backbone, self.sampling, self._seed = backbone, sampling, seed
        self.engine: Sampler = (Engine if backbone.plan.packed else PaddedEngine)(backbone, sampling)

    def __call__(
        self,
        policy: Role,
        examples: Sequence[Example],
        step: int,
        head: Head | None = None,
        kept: KeptPrompts | None = None,
    ) -> list[Episode]:
        prompts = [example.rows[0].ids for example in examples]
        with self._backbone.residency.with_embeddings():
            replies = self.engine.sample(
                policy, prompts, self.sampling.noise(self._seed, step, len(prompts)), head, kept
            )
        return episodes_of(examples, replies)
