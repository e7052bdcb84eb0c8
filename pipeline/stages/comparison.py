"""What two policies' replies to the same prompts show, in numbers and in words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onecard.pipeline.data.chat import Chat
from onecard.pipeline.protocol import Metrics, Noted, Sample
from onecard.pipeline.stages.episodes import Episode
from onecard.pipeline.train.statistics import finite, mean_interval, share_won, wilson_interval


@dataclass(frozen=True, kw_only=True)
class Side:
    episodes: list[Episode]
    training: Tensor | None
    """Scores by the reward that the policy learnt from."""
    judged: Tensor | None
    log_ratios: Tensor
    """Of each reply, to the policy before."""

    @classmethod
    def join(cls, parts: Sequence["Side"]) -> "Side":
        def joined(name: str) -> Any:
            tensors = [getattr(part, name) for part in parts]
            return None if tensors[0] is None else torch.cat(tensors)

        episodes = [episode for part in parts for episode in part.episodes]
        return cls(episodes=episodes, **{name: joined(name) for name in ("training", "judged", "log_ratios")})

    def saved(self) -> dict[str, Any]:
        """Without the prompts, which follow from the seed."""
        return vars(self) | {"episodes": [torch.tensor(episode.reply) for episode in self.episodes]}

    @property
    def scores(self) -> Tensor | None:
        return self.training if self.judged is None else self.judged

    def samples(self, chat: Chat) -> list[Sample]:
        scores = [None] * len(self.episodes) if self.scores is None else self.scores.tolist()
        return [episode.sample(chat, score) for episode, score in zip(self.episodes, scores, strict=True)]

    def describe(self, chat: Chat) -> Metrics:
        replies = [episode.reply for episode in self.episodes]
        return {
            "reply_tokens": float(np.mean(list(map(len, replies)))),
            "distinct": len(set(map(chat.reply_text, replies))) / len(replies),
            "never_ended": float(np.mean([not chat.ended(reply) for reply in replies])),
        }


@dataclass(frozen=True)
class Comparison:
    before: Side
    after: Side
    chat: Chat
    reinforced: bool
    """Whether the policy has learnt from the training reward."""

    @cached_property
    def metrics(self) -> Metrics:
        before, after = self.before, self.after
        metrics = {
            "replies": len(after.episodes),
            "prompts": len(set(self._prompts)),
            "kl": after.log_ratios.mean().item(),
        }
        for when, side in (("before", before), ("after", after)):
            metrics |= {f"{name}_{when}": value for name, value in side.describe(self.chat).items()}
        if before.scores is not None and after.scores is not None:
            metrics |= self._change("reward", before.scores, after.scores) | self._win_rate(before.scores, after.scores)
        if before.judged is not None and before.training is not None and after.training is not None:
            metrics |= self._change("training_reward", before.training, after.training)
        return finite(metrics)

    def side_by_side(self) -> Iterator[dict[str, object]]:
        for before, after in zip(self.before.samples(self.chat), self.after.samples(self.chat), strict=True):
            replies = {"prompt": before.prompt, "before": before.reply, "after": after.reply}
            yield replies | {"score_before": before.score, "score_after": after.score}

    def notes(self) -> Iterator[Noted]:
        yield Noted(
            message=(
                "Over {replies:,} replies to {prompts:,} prompt(s), KL is {kl:.2f}. Their length went from "
                "{reply_tokens_before:.1f} tokens to "
                "{reply_tokens_after:.1f}, distinct ones from {distinct_before:.0%} to {distinct_after:.0%}, and those "
                "that never ended from {never_ended_before:.0%} to {never_ended_after:.0%}."
            ).format_map(self.metrics)
        )
        if "reward_gain_low" not in self.metrics:
            return
        rose, fell = self.metrics["reward_gain_low"] > 0, self.metrics["reward_gain_high"] < 0
        verdict = "It is better." if rose else "It is worse." if fell else "That could be chance."
        message = (
            "reward went from {reward_before:.3g} to {reward_after:.3g}: a gain of {reward_gain:.3g} (95% interval "
            "{reward_gain_low:.3g} to {reward_gain_high:.3g}). The new reply wins {win_rate:.1%} of the time "
            "({win_rate_low:.1%} to {win_rate_high:.1%})."
        ).format_map(self.metrics)
        whose = "The training" if self.after.judged is None else "The judge's"
        yield Noted(level="info" if rose else "warning", message=f"{whose} {message} {verdict}")
        if self.reinforced and not rose and self.metrics.get("training_reward_gain_low", 0) > 0:
            yield Noted(
                level="warning",
                message=f"The training reward rose by {self.metrics['training_reward_gain']:.3g}, and no rise shows in "
                "the judge's, so the policy may be exploiting its reward. Read replies.jsonl; then raise beta, or "
                "train less.",
            )

    @cached_property
    def _prompts(self) -> list[bytes]:
        return [episode.prompt.tobytes() for episode in self.after.episodes]

    def _change(self, name: str, before: Tensor, after: Tensor) -> Metrics:
        metrics: Metrics = {}
        for what, numbers in (("before", before), ("after", after), ("gain", after - before)):
            keys = (f"{name}_{what}{bound}" for bound in ("", "_low", "_high"))
            metrics |= zip(keys, mean_interval(numbers, self._prompts), strict=True)
        return metrics

    def _win_rate(self, before: Tensor, after: Tensor) -> Metrics:
        """The wider of two intervals: Wilson's holds near 0 and 1, and the other where prompts repeat."""
        share, prompts = share_won(after, before), len(set(self._prompts))
        _, *grouped = mean_interval(((after - before).sign() + 1) / 2, self._prompts)
        bounds = [*grouped, *wilson_interval(share, prompts if prompts > 1 else len(after))]
        return {"win_rate": share, "win_rate_low": max(0.0, min(bounds)), "win_rate_high": min(1.0, max(bounds))}
