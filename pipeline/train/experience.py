"""One rollout's numbers, from which the policy learns."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from onecard.pipeline.data.tokens import Tokens
from onecard.pipeline.spec import Ppo
from onecard.pipeline.train import losses


@dataclass(frozen=True)
class Experience:
    actions: Sequence[Tokens]
    numbers: Sequence[Tensor]
    """For each episode, [actions, columns]. PPO's are the log-probability, value, advantage and return."""
    kl: float
    """Nats per episode between the policy and the reference."""

    def of(self, episodes: Sequence[int], place: torch.device) -> tuple[Tensor, ...]:
        return torch.cat([self.numbers[episode] for episode in episodes]).to(place).unbind(1)


def estimate(
    actions: Sequence[Tokens],
    scores: Tensor,
    *,
    logprobs: list[Tensor],
    reference_logprobs: list[Tensor],
    values: list[Tensor],
    beta: float,
    stage: Ppo,
) -> Experience:
    lengths = torch.tensor([len(row.read) for row in actions])
    policy, reference, value = (pad_sequence(part, batch_first=True) for part in (logprobs, reference_logprobs, values))
    rewards = losses.token_rewards(policy - reference, scores, lengths, beta)
    live = torch.arange(policy.shape[1]) < lengths[:, None]
    # A critic lags behind a rising reward. GAE would then see a windfall at each reply's end, and teach the policy to
    # get there sooner. So its level is set from this rollout's returns, and it learns only how states differ.
    lag = losses.advantages(rewards, value, lengths, stage.gamma, gae_lambda=1)[live].mean()
    advantage = losses.advantages(rewards, value + lag, lengths, stage.gamma, stage.gae_lambda)
    numbers = torch.stack([policy[live], value[live], losses.whiten(advantage[live]), (advantage + value)[live]], 1)
    return Experience(actions, numbers.split(lengths.tolist()), kl=(policy - reference).sum(1).mean().item())
