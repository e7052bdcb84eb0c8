"""Replaces each `auto` and each default that depends on something else, once for a job: they change the maths."""

from dataclasses import dataclass

from onecard.pipeline.errors import JobError
from onecard.pipeline.lineage import Lineage
from onecard.pipeline.memory.facts import Facts
from onecard.pipeline.memory.workload import DEFAULT_MAX_LENGTH, max_length
from onecard.pipeline.protocol import Card
from onecard.pipeline.spec import (
    AnyReward,
    Classifier,
    Evaluate,
    Job,
    Ppo,
    Reading,
    Reinforcing,
    Reward,
    Stage,
    Training,
)

LARGE_SHARE = 0.4
"""Of the budget. A model whose 16-bit weights take more is quantised."""
SMALL_MODEL = 10**9
"""Parameters. Under this, quantising loses accuracy for little memory, and an update moves a policy less."""


def settle(job: Job, facts: Facts, card: Card) -> Job:
    settling = _Settling(job, facts, card)
    stages = [settling.stage(index) for index in range(len(job.stages))]
    return job.model_copy(update={"precision": settling.precision(), "stages": stages} | settling.storage())


@dataclass(frozen=True)
class _Settling:
    job: Job
    facts: Facts
    card: Card

    def precision(self) -> str:
        stated, on_gpu = self.job.precision, self.card.device == "cuda"
        if stated == "bf16" and on_gpu and not self.card.has_bf16:
            raise JobError(f"{self.card.name} has no bf16. Use 'precision: fp16', or leave precision out.")
        return stated if stated != "auto" else "bf16" if self.card.has_bf16 else "fp16" if on_gpu else "fp32"

    def storage(self) -> dict[str, object]:
        job, lineage = self.job, Lineage(self.job, self.facts.bases)
        training = {index: stage for index, stage in enumerate(job.stages) if isinstance(stage, Training)}
        bases = {index: lineage.start(index).base.name for index in training}
        frozen = [name for index, name in bases.items() if not training[index].full]
        evaluated = (lineage.made(index) for index, stage in enumerate(job.stages) if isinstance(stage, Evaluate))
        judged = [policy.base.name for policy in evaluated if policy.adapter]
        if training and not frozen and job.quantization not in ("auto", "none"):
            raise JobError("A full fine-tune trains every weight, so none can be quantised. Leave quantization out.")
        for index, name in bases.items():
            if self.facts.shape(name).stored_as and training[index].full:
                raise JobError(f"{name} is quantised, so its weights cannot be trained. Name the 16-bit model.")
        name = lineage.policy(len(job.stages)).base.name
        if (stored := self.facts.shape(name).stored_as) is None:
            return {"quantization": self._quantization(*frozen, *judged)}
        if job.quantization not in ("auto", stored.kind):
            raise JobError(f"{name} is stored as {stored.kind}. Leave quantization out, or name the 16-bit model.")
        return {"quantization": stored.kind, "double_quantization": stored.double}

    def stage(self, index: int) -> Stage:
        stage, lineage = self.job.stages[index], Lineage(self.job, self.facts.bases)
        if isinstance(stage, Evaluate):
            stage = _sampling_as_in_training(stage, lineage.trainer(index))
        if not isinstance(stage, Reading):
            return stage
        shape = self.facts.shape(lineage.start(index).base.name)
        settled: dict[str, object] = {"max_length": max_length(stage, shape)}
        if isinstance(stage, Reinforcing | Evaluate):
            settled["reward"] = list(map(self._reward, stage.reward))
        if isinstance(stage, Training):
            boost = stage.small_model_boost if shape.parameters < SMALL_MODEL else 1
            settled["learning_rate"] = stage.learning_rate or round(stage.peak_rate * boost, 12)
            if not stage.steps and not isinstance(stage, Reinforcing):
                settled["epochs"] = stage.epochs or 1.0
            if not stage.eval_data and stage.eval_size is None and self._needs_held_out(index):
                settled["eval_size"] = "auto"
        return stage.model_copy(update=settled)

    def _needs_held_out(self, index: int) -> bool:
        later = self.job.stages[index + 1 :]
        judged = any(isinstance(stage, Evaluate) and not stage.data for stage in later)
        return judged or isinstance(self.job.stages[index], Reward)

    def _reward(self, reward: AnyReward) -> AnyReward:
        if not isinstance(reward, Classifier) or reward.quantization != "auto":
            return reward
        small = self.facts.shape(reward.model).parameters < SMALL_MODEL
        return reward.model_copy(update={"quantization": "none" if small else self._quantization(reward.model)})

    def _quantization(self, *names: str) -> str:
        if self.job.quantization != "auto":
            return self.job.quantization
        large = any(2 * self.facts.shape(name).parameters > LARGE_SHARE * self.card.budget_bytes for name in names)
        return "nf4" if self.card.device == "cuda" and large else "none"


def _sampling_as_in_training(stage: Evaluate, trainer: Training | None) -> Evaluate:
    like = trainer if isinstance(trainer, Reinforcing) else Ppo(data=["any"])
    settled = {name: getattr(stage, name) or getattr(like, name) for name in ("max_new_tokens", "temperature")}
    # A shorter limit that SFT or DPO had might leave no room for a reply.
    if not stage.max_length and trainer and (like is trainer or (trainer.max_length or 0) > DEFAULT_MAX_LENGTH):
        settled["max_length"] = trainer.max_length
    return stage.model_copy(update=settled)
