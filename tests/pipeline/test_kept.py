"""The best and the newest steps are kept as models, and other jobs can use them."""

import errno
import shutil
import threading

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from onecard.pipeline.protocol import GaveWay, StageFolder
from onecard.pipeline.stages import model_card
from onecard.pipeline.stages.kinds import run
from onecard.pipeline.stages.rewards import Rewards
from onecard.pipeline.stages.sft import SftStage
from onecard.pipeline.stopping import Stopped
from onecard.pipeline.train.checkpoints import Checkpoint, load_checkpoint
from tests.workbench import MERGE, conversations, ppo, prompts, reward, sft

STEADY = {"schedule": "constant", "warmup": 0}


def steps_on(shelf):
    return [kept.step for kept in shelf.read().values()]


def stop_after(bench, step):
    context = bench.context(0)
    context.stop.is_set = lambda: bench.events(0, "step")[-1].step == step
    with pytest.raises(Stopped):
        run(context)
    return context.folder


def taking(bench, part, folder):
    """As `found`, for a job that names `{job: earlier, checkpoint: newest}`."""
    name = f"earlier:{part}:newest"
    return {"models": {name: str(folder)}, "bases": {name: bench.job.model} if folder.name == "adapter" else {}}


NEWEST = {"job": "earlier", "checkpoint": "newest"}


def test_the_best_step_outlasts_pruning_a_resume_and_success(job, monkeypatch):
    losses = iter([3, 1, 2, 4, 5, 6, 7, 8])
    monkeypatch.setattr(SftStage, "evaluate", lambda _: {"loss": next(losses)})
    bench, shorter = job(sft(steps=7, eval_every=1, checkpoint_every=1, **STEADY)), job(sft(steps=2, **STEADY))
    folder = stop_after(bench, 5)
    assert (steps_on(folder.kept), folder.kept.best().step) == ([5, 4, 2], 2)
    assert bench.run()[0].metrics["best_step"] == 2
    assert "By eval_loss, step 2 is the best, at 1." in bench.events(0, "note")[0].message
    folder.tidy()
    (best,) = folder.kept.read()
    assert "best_step" not in shorter.run()[0].metrics
    for file in (best / "adapter").iterdir():
        assert file.read_bytes() == (shorter.folder / "1-sft/adapter" / file.name).read_bytes()


def test_with_nothing_held_out_ppo_goes_by_its_recent_reward(job, monkeypatch):
    monkeypatch.setattr("onecard.pipeline.stages.reinforcing.RECENT_EPISODES", 16)
    rewards = iter([0.0, 2.0, 9.0, 3.0, 0.0, 0.0])
    monkeypatch.setattr(Rewards, "each", lambda _, episodes, __: torch.full((1, len(episodes)), next(rewards)))
    bench = job(reward(steps=1), ppo(steps=6, max_new_tokens=1, missing_eos_penalty=0))
    assert bench.run()[1].metrics["best_step"] == 4
    assert bench.series(1, "recent_reward") == [0, 1, 5, 4, 2, 1]


@pytest.mark.parametrize("finetune", ["lora", "full"])
def test_a_stopped_stages_policy_is_evaluated_continued_and_merged(job, finetune):
    first = job(sft(steps=9, finetune=finetune), template="chatml")
    (folder,) = stop_after(first, 2).kept.read()
    found = taking(first, "policy", folder / ("model" if finetune == "full" else "adapter"))
    judge = {"kind": "evaluate", "data": prompts(), "replies": 4, "max_new_tokens": 2}
    later = job(*(stage | {"policy": NEWEST} for stage in (judge, MERGE, sft(steps=1))), found=found)
    judged, merged, continued = (result.metrics for result in later.run())
    assert judged["kl"] != 0 and "drift" not in merged
    assert continued["loss"] < first.series(0, "loss")[0]
    assert "<|im_start|>" in AutoTokenizer.from_pretrained(later.folder / "2-merge/model").chat_template


def test_a_stopped_stages_reward_model_scores_and_merges_with_its_head(job):
    first = job(reward(steps=9))
    (folder,) = stop_after(first, 2).kept.read()
    stages = ppo(steps=1, reward=NEWEST), MERGE | {"export": "reward", "reward": NEWEST}
    later = job(*stages, found=taking(first, "reward", folder / "adapter"))
    later.run()
    assert "of step 2 was never measured" in later.events(0, "note")[0].message
    head = load_file(later.folder / "2-merge/model/model.safetensors")["score.weight"]
    assert torch.equal(head, load_checkpoint(first.context(0).folder).state["optimiser"]["weights"][-1])
    tokenizer = AutoTokenizer.from_pretrained(folder / "adapter")
    assert tokenizer.pad_token_id != tokenizer.eos_token_id


def test_training_goes_on_while_a_checkpoint_is_written_and_changes_nothing_in_it(job, monkeypatch):
    bench, shorter, went_on = job(sft(steps=3, checkpoint_every=2, **STEADY)), job(sft(**STEADY)), threading.Event()
    shorter.run()

    def save(checkpoint, folder, original=Checkpoint.save):
        assert went_on.wait(60)
        original(checkpoint, folder)
        if checkpoint.step == 2:
            shutil.copytree(folder.checkpoints, bench.folder / "copy/checkpoints")

    monkeypatch.setattr(Checkpoint, "save", save)
    monkeypatch.setattr(SftStage, "evaluate", lambda _: went_on.set() or {})
    bench.run()
    late, prompt = (load_checkpoint(one) for one in (StageFolder(bench.folder / "copy"), shorter.context(0).folder))
    torch.testing.assert_close(late.state["optimiser"], prompt.state["optimiser"], rtol=0, atol=0)


@pytest.mark.parametrize("ending", ["none", "stop", "last step"])
def test_a_write_that_fails_fails_the_stage_however_it_would_have_ended(job, monkeypatch, ending):
    def save(*_):
        raise OSError(errno.EIO, "the disk has gone")

    monkeypatch.setattr(Checkpoint, "save", save)
    bench = job(sft(steps=1 if ending == "last step" else 50, checkpoint_every=1))
    context = bench.context(0)
    if ending == "stop":
        context.stop.set()
    with pytest.raises(OSError, match="the disk has gone"):
        run(context)
    assert (context.folder.read_result(), bench.events(0, "checkpoint")) == (None, [])
    assert len(bench.events(0, "step")) <= 2


def test_an_evaluation_does_a_damaged_step_again_and_its_card_hashes_nothing_twice(job, monkeypatch):
    bench = job(sft(steps=1, data=conversations(4)), {"kind": "evaluate", "replies": 65, "max_new_tokens": 1})
    folder = bench.context(1).folder
    folder.give_way.touch()
    with pytest.raises(GaveWay):
        bench.run()
    folder.give_way.unlink()
    (file,) = folder.checkpoint_files()
    file.write_bytes(file.read_bytes().replace(b"episodes", b"episodez"))
    monkeypatch.setattr(model_card, "hashlib", None)
    assert bench.run()[1].metrics["replies"] == 65
    assert [event.step for event in bench.events(1, "step")] == [1, 1, 2]
