"""What would end a run only after hours: a leak, a long last row, or a late stage that cannot load."""

import gc
import sys

import torch

from onecard.pipeline import preparation
from onecard.pipeline.memory.forecast import forecast
from onecard.pipeline.stages.reinforcing import ReinforcingStage
from tests.pipeline.test_planner import gpu, pipeline
from tests.workbench import conversations, ppo, prompts, reward, sft


def test_host_memory_is_flat_over_1000_steps(job, model, monkeypatch):
    counts = []

    def review(stage, step, metrics, original=ReinforcingStage.review):
        # At the same place in the guard's round, and long after a checkpoint.
        if step in (192, 992):
            gc.collect()
            tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
            counts.append((len(tensors), sum(each.numel() for each in tensors), sys.getallocatedblocks()))
        return original(stage, step, metrics)

    monkeypatch.setattr(ReinforcingStage, "review", review)
    sizes = {"steps": 1000, "batch_size": 2, "max_new_tokens": 1, "learning_rate": 1e-5}
    stages = reward(steps=1), ppo(**sizes, eval_data=prompts()[:1], eval_every=100, checkpoint_every=100)
    job(*stages, base=model(num_hidden_layers=1, hidden_size=16), lora={"targets": "q_proj"}, template="none").run()
    (*tensors, blocks), (*later_tensors, later_blocks) = counts
    assert later_tensors == tensors
    assert later_blocks - blocks < 800, "Python keeps an object for each step"


def test_the_plan_covers_a_longest_row_that_comes_after_those_that_were_checked(job, monkeypatch):
    monkeypatch.setattr(preparation, "MOST_ROWS", 5)
    bench = job(sft(data=[*conversations(7), {"prompt": "Go on.", "completion": "ab" * 100}], steps=None, batch_size=1))
    promised = forecast(bench.job, bench.report.facts, bench.card).stages[0]
    prepared = preparation.prepare(bench.context(0).order, bench.job.stages[0])
    assert 200 < prepared.planner.work.lengths.longest_row <= prepared.plan.tokens_per_pass
    assert prepared.planner.footprint(prepared.plan).peak <= promised.peak_bytes


def test_a_reward_model_that_would_not_load_refuses_the_job_before_its_first_stage():
    answer = forecast(*pipeline("llama-1b", 256, judge="llama-2-13b"), gpu(6, host_gib=6))
    assert [stage.fits for stage in answer.stages[:3]] == [True, True, False]
    assert not answer.fits and "ppo" in answer.problem
