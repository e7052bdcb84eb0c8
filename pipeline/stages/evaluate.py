"""The policy before and after training, on the same prompts and with the same sampling noise."""

import json
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from onecard.pipeline.data.examples import Example
from onecard.pipeline.data.splits import full_batch
from onecard.pipeline.memory.workload import REPLIES_A_STEP
from onecard.pipeline.model.adapter_files import load_adapter
from onecard.pipeline.model.backbone import Backbone
from onecard.pipeline.model.reloading import load_whole
from onecard.pipeline.model.roles import Role
from onecard.pipeline.model.sampling import Reply, Sampling
from onecard.pipeline.model.starting import every_weight
from onecard.pipeline.preparation import Prepared, prepare
from onecard.pipeline.protocol import Metrics, Noted, Result
from onecard.pipeline.spec import Evaluate, Reinforcing
from onecard.pipeline.stages.comparison import Comparison, Side
from onecard.pipeline.stages.context import Context
from onecard.pipeline.stages.episodes import episodes_of
from onecard.pipeline.stages.rewards import Rewards
from onecard.pipeline.stages.rollouts import Rollouts
from onecard.pipeline.stages.sources import Sources
from onecard.pipeline.stages.training import load_start
from onecard.pipeline.train.checkpoints import State
from onecard.pipeline.train.fitting import Fitting
from onecard.pipeline.train.stepping import Progress, Stepping

Sides = tuple[Side, Side]
FIRST_NOISE = 10**9
"""Past every training step's, so that no reply is one that training sampled."""
SAMPLES_SHOWN = 4
RULES_AT_ONCE = 16


class Evaluation:
    def __init__(self, context: Context, stage: Evaluate, resources: ExitStack, prepared: Prepared) -> None:
        sources, work, device = Sources(context), prepared.planner.work, context.device
        self.stage, self.chat, self.device = stage, prepared.chat, device
        self.prompts = full_batch(prepared.train, stage.replies, stage.seed, step=1)
        self.training_rewards = len(sources.lineage.training_rewards(context.order.index))
        self.rewards = Rewards(sources, work.judges)
        model, before = load_start(sources, prepared)
        roles = before.role, _trained_policy(sources, model)
        self.backbone = Backbone(model, device, prepared.plan, work.storage, logits=True)
        self.before, self.after = (role.frozen(device.place, device.dtype) for role in roles)
        trainer = sources.lineage.trainer(context.order.index)
        self.reinforced = isinstance(trainer, Reinforcing)
        at_once = trainer.batch_size if isinstance(trainer, Reinforcing) else RULES_AT_ONCE
        self.rewards.attach(self.backbone, self.chat, resources, at_once)
        sampling = Sampling(
            temperature=stage.temperature or 1, max_new_tokens=work.new_tokens, stop_tokens=self.chat.stop_tokens
        )
        self.rollouts = Rollouts(self.backbone, sampling, stage.seed)

    def compare(self, step: int) -> Sides:
        return self._side(self.before, step), self._side(self.after, step)

    def restored(self, saved: State, step: int) -> Side:
        replies = (Reply(reply.numpy()) for reply in saved["episodes"])
        return replace(Side(**saved), episodes=episodes_of(self._prompts_of(step), replies))

    def _prompts_of(self, step: int) -> list[Example]:
        return self.prompts[(step - 1) * REPLIES_A_STEP : step * REPLIES_A_STEP]

    def _side(self, policy: Role, step: int) -> Side:
        with self.device.phase("rollout"):
            episodes = self.rollouts(policy, self._prompts_of(step), FIRST_NOISE + step)
        with self.device.phase("score"):
            scores, count = self.rewards.each(episodes), self.training_rewards
        with self.device.phase("estimate"):
            log_ratios = torch.zeros(len(episodes))
            if policy is not self.before:
                rows, temperature = [episode.actions for episode in episodes], self.rollouts.sampling.temperature
                sampled = torch.stack([episode.logprobs.sum() for episode in episodes])
                log_ratios = sampled - self.backbone.reply_logprobs(self.before, rows, temperature)
        training = self.rewards.total(scores, slice(count)) if count else None
        judged = self.rewards.total(scores, slice(count, None)) if self.stage.reward else None
        return Side(episodes=episodes, training=training, judged=judged, log_ratios=log_ratios)


def _trained_policy(sources: Sources, model: PreTrainedModel) -> Role:
    """As a role on the backbone that it was trained from."""
    learnt = sources.lineage.made(sources.context.order.index)
    if learnt.adapter:
        return load_adapter(sources.folder(learnt.adapter), model).role
    return every_weight(Role(), load_whole(sources.folder(learnt.base)), logits=True)


class Comparing(Stepping):
    def __init__(self, run: Evaluation, fitting: Fitting, context: Context) -> None:
        super().__init__(fitting, context.folder, context.stop)
        self._run = run
        self._sides: list[Sides] = []

    def comparison(self) -> Comparison:
        self.take_steps()
        before, after = map(Side.join, zip(*self._sides, strict=True))
        return Comparison(before, after, self._run.chat, self._run.reinforced)

    def work(self, step: int) -> Progress:
        device = self.fitting.device
        start = device.clock()
        before, after = self.fitting.attempt("Evaluation", partial(self._run.compare, step), self.follow_plan)
        self._sides.append((before, after))
        metrics = {"seconds": device.clock() - start} | device.take_counts()
        return Progress(metrics, after.samples(self._run.chat)[:SAMPLES_SHOWN])

    def follow_plan(self) -> None:
        self._run.backbone.follow(self.fitting.plan)

    def state(self) -> State:
        return {"sides": [(before.saved(), after.saved()) for before, after in self._sides]}

    def restore(self, state: State) -> None:
        side = self._run.restored
        self._sides = [
            (side(before, step), side(after, step)) for step, (before, after) in enumerate(state["sides"], 1)
        ]


def evaluate(context: Context, stage: Evaluate) -> Result:
    prepared, folder = prepare(context.order, stage, context.folder.tokens), context.folder
    fitting = Fitting(prepared.planner, prepared.plan, context.device, folder)

    def make(draft: Path) -> Metrics:
        with ExitStack() as resources:
            build = partial(Evaluation, context, stage, resources)
            run = fitting.attempt("Loading", lambda: build(replace(prepared, plan=fitting.plan)))
            comparison = Comparing(run, fitting, context).comparison()
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in comparison.side_by_side())
        (draft / "replies.jsonl").write_text("".join(lines), encoding="utf-8")
        for note in (*(Noted(level="warning", message=text) for text in prepared.notes), *comparison.notes()):
            folder.append_event(note)
        return comparison.metrics | ({"seen_in_training": 1} if prepared.seen_in_training else {})

    return context.produce("report", make)
