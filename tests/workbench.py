"""Runs a job's stages in the test's own process, on tiny models."""

import json
import random
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from onecard.pipeline.checks import CheckJob
from onecard.pipeline.data.tokens import Tokens
from onecard.pipeline.inputs import DataFile, Inputs
from onecard.pipeline.preflight import check_job
from onecard.pipeline.preparation import prepare
from onecard.pipeline.protocol import Card, Order, StageFolder
from onecard.pipeline.spec import parse_job
from onecard.pipeline.stages.context import Context
from onecard.pipeline.stages.kinds import ALGORITHMS, run

CPU = Card(device="cpu", name="CPU", budget_bytes=4 * 2**30)
TOPICS = ["tea", "the rain", "a film", "this phone", "my old red bicycle", "soup"]


def words(rng, letters):
    return "".join(rng.choices(letters, k=rng.randint(2, 9)))


def conversations(count=12, seed=0):
    rng = random.Random(seed)
    return [{"prompt": f"On {rng.choice(TOPICS)}?", "completion": words(rng, "abxy")} for _ in range(count)]


def pairs(count=24, seed=0):
    """People prefer the start of the alphabet."""
    rng = random.Random(seed)
    return [
        {"prompt": f"On {rng.choice(TOPICS)}?", "chosen": words(rng, "ab"), "rejected": words(rng, "xy")}
        for _ in range(count)
    ]


def prompts():
    return [{"prompt": f"On {topic}?"} for topic in TOPICS]


def sft(**settings):
    return {"kind": "sft", "data": conversations(), "steps": 2, "batch_size": 6, "learning_rate": 5e-3} | settings


def reward(**settings):
    return {"kind": "reward", "data": pairs(), "steps": 2, "batch_size": 6, "learning_rate": 5e-3} | settings


def ppo(**settings):
    sizes = {"steps": 2, "batch_size": 8, "max_new_tokens": 6}
    return {"kind": "ppo", "data": prompts(), "learning_rate": 3e-3} | sizes | settings


def dpo(**settings):
    return reward(kind="dpo") | settings


def grpo(**settings):
    return ppo(kind="grpo", group_size=4) | settings


SOME_IDS = [0, 70, 71, 90, 3, 110, 75, 1]
MERGE = {"kind": "merge"}


class Workbench:
    """Stages give their rows in place of a file's name. `found` is what a server would add to the job's inputs."""

    def __init__(self, folder, model, stages, card=CPU, found=None, **settings):
        self.folder, self.card, datasets = folder, card, {}
        folder.mkdir(exist_ok=True)

        def as_file(rows):
            path = folder / f"rows-{len(datasets)}.jsonl"
            path.write_text("\n".join(map(json.dumps, rows)))
            datasets[path.name] = DataFile(path=path, name=path.name)
            return path.name

        stages = [
            stage | {key: as_file(stage[key]) for key in ("data", "eval_data") if key in stage} for stage in stages
        ]
        job = parse_job({"model": str(model), "stages": stages, **settings})
        found = found or {}
        models = {name: name for name in job.model_names()} | found.get("models", {})
        self.inputs = Inputs(**found | {"datasets": datasets, "models": models})
        self.report = check_job(CheckJob(job=job, inputs=self.inputs, card=card))
        self.job = self.report.job

    def context(self, index):
        folder = StageFolder(self.folder / self.job.stage_name(index))
        order = Order(job=self.job, index=index, inputs=self.inputs, card=self.card)
        folder.write_order(order)
        return Context(order, folder)

    def run(self, count=None):
        return [run(self.context(index)) for index in range(len(self.job.stages))[:count]]

    def stage(self, index=-1, **plan):
        """A stage that is ready for its first update, after those before it have run."""
        index %= len(self.job.stages)
        self.run(index)
        context, stage = self.context(index), self.job.stages[index]
        prepared = prepare(context.order, stage)
        if plan:  # Kept prompts go with neither recomputation nor padding, so a test's own plan asks for them.
            plan = {"keeps_prompts": False} | plan
        if "rollout_rows" in plan:
            plan = {"cache_tokens": 10**6} | plan
        prepared = replace(prepared, plan=replace(prepared.plan, **plan))
        built = ALGORITHMS[stage.kind](context, stage, prepared)
        built.optimiser.schedule(1, 1)
        return built

    def as_earlier(self, **parts):
        """As `found`, for a job that names this one as `earlier`: each part's adapter, by its path."""
        models = {f"earlier:{part}": str(self.folder / path) for part, path in parts.items()}
        return {"models": models, "bases": dict.fromkeys(models, self.job.model)}

    def events(self, index, kind):
        events, _ = StageFolder(self.folder / self.job.stage_name(index)).read_events()
        return [event for event in events if event.type == kind]

    def series(self, index, metric):
        return [event.metrics[metric] for event in self.events(index, "step")]


def disturb(role, size=0.05):
    """A new adapter changes nothing, which would hide most faults."""
    generator = torch.Generator().manual_seed(7)
    with torch.no_grad():
        for tensor in role.tensors():
            tensor += size * torch.randn(tensor.shape, generator=generator).to(tensor.device)
    return role


def logprobs_of(stage, role, ids):
    return stage.backbone.measure(role, [Tokens.predicting(np.int32(ids), 1)], partial(stage.backbone.logprobs, role))[
        0
    ]


def stock_logprobs(model, ids):
    ids = torch.tensor(ids, dtype=torch.int64)
    return model(ids[None]).logits[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def scores_of(stage, episodes):
    """Before PPO's own penalties."""
    return stage.rewards.total(stage.rewards.each(episodes))


def gradient(stage, update):
    """What `update` would have applied, as one vector, with nothing applied."""
    taken = []
    stage.optimiser.step = lambda: taken.append(
        torch.cat([weight.grad.flatten() for weight in stage.optimiser.weights])
    )
    update()
    del stage.optimiser.step
    stage.optimiser.discard_gradients()
    return taken[0].cpu()


def relative_gap(actual, expected):
    return ((actual.float().cpu() - expected.float().cpu()).norm() / expected.float().cpu().norm()).item()
