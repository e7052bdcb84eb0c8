"""Memory runs out in every phase, and what moves to and from the host is counted."""

import pytest
import torch
from safetensors.torch import load_file

from onecard.pipeline.errors import JobError, is_out_of_memory
from onecard.pipeline.memory.device import Device
from onecard.pipeline.memory.moves import HostCopy
from onecard.pipeline.model.backbone import Backbone
from onecard.pipeline.model.residency import Residency
from onecard.pipeline.model.slots import Slots
from onecard.pipeline.model.vocabulary import Vocabulary
from onecard.pipeline.stages import training
from onecard.pipeline.stages.ppo import PpoStage
from onecard.pipeline.stages.reward import RewardStage
from onecard.pipeline.train.optimiser import Optimiser
from tests.workbench import CPU, conversations, ppo, prompts, relative_gap, reward, sft

PPO = [reward(), ppo(eval_data=prompts())]


def fail_once(monkeypatch, owner, name, call=1):
    original, calls = getattr(owner, name), []

    def failing(*args, **kwargs):
        calls.append(None)
        if len(calls) == call:
            raise torch.OutOfMemoryError
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)


def trained(bench):
    tensors = load_file(
        bench.folder / bench.job.stage_name(len(bench.job.stages) - 1) / "adapter/adapter_model.safetensors"
    )
    return torch.cat([tensors[name].flatten() for name in sorted(tensors) if "lora_B" in name])


@pytest.fixture(scope="module")
def untroubled():
    """What each job ends with, by its stages."""
    return {}


@pytest.mark.parametrize(
    ("stages", "owner", "name", "call", "what"),
    [
        pytest.param(PPO, Residency, "follow", 1, "Loading", id="load"),
        pytest.param(PPO, Slots, "begin", 2, "Step 2", id="prefill"),
        pytest.param(PPO, Slots, "step", 3, "Step 1", id="decode"),
        pytest.param(PPO, Backbone, "measure", 1, "Step 1", id="score"),
        pytest.param(PPO, Vocabulary, "logprobs", 2, "Step 1", id="estimate"),
        pytest.param(PPO, Optimiser, "accumulate", 2, "Step 2", id="learn"),
        pytest.param(PPO, Optimiser, "step", 2, "Step 2", id="optimiser"),
        pytest.param(PPO, PpoStage, "evaluate", 1, "Evaluation", id="evaluate"),
        pytest.param([sft(data=conversations(6))], Optimiser, "step", 1, "Step 1", id="sft"),
        pytest.param([reward()], Optimiser, "step", 2, "Step 2", id="reward"),
        pytest.param([reward()], RewardStage, "_score", 3, "Saving", id="export"),
        pytest.param([sft()], training, "verify_adapter", 1, "The check", id="check"),
    ],
)
def test_the_stage_takes_a_smaller_plan_and_ends_where_it_would_have(
    job, monkeypatch, untroubled, stages, owner, name, call, what
):
    if repr(stages) not in untroubled:
        (clean := job(*stages)).run()
        untroubled[repr(stages)] = trained(clean)
    troubled, last = job(*stages), len(stages) - 1
    troubled.run(last)
    fail_once(monkeypatch, owner, name, call)
    troubled.run()
    warnings = [note.message for note in troubled.events(last, "note") if "ran out of memory" in note.message]
    assert [warning.startswith(what) for warning in warnings] == [True]
    assert [event.step for event in troubled.events(last, "step")] == [1, 2]
    assert relative_gap(trained(troubled), untroubled[repr(stages)]) < 0.01


def test_fp16_survives_running_out_after_its_gradients_were_unscaled(job, monkeypatch):
    fail_once(monkeypatch, torch.nn.utils, "clip_grad_norm_")
    bench = job(sft(), precision="fp16")
    assert bench.run()[0].metrics["skipped_steps"] == 0
    assert len(bench.events(0, "note")) == 1


def test_a_backbone_that_made_room_comes_back_after_a_failed_visit(job, model, monkeypatch):
    stage = job(reward(model=str(model("gpt2"))), ppo()).stage(backbone_leaves=True)
    fail_once(monkeypatch, HostCopy, "arrive")
    with pytest.raises(torch.OutOfMemoryError):
        stage.update(1)
    stage.device.take_counts()
    stage.backbone.follow(stage.backbone.plan)
    assert stage.device.take_counts()["upload_bytes"] >= 4 * stage.backbone.model.num_parameters()


@pytest.mark.parametrize("words", ["CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"])
def test_the_drivers_own_errors_count_as_running_out(words):
    assert is_out_of_memory(RuntimeError(words))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access"))


def test_a_stage_that_no_longer_fits_says_so(job):
    bench = job(sft())
    bench.card = CPU.model_copy(update={"budget_bytes": 2**28})
    with pytest.raises(JobError, match=r"needs 0\.6 GiB, and the budget is 0\.2 GiB"):
        bench.run()


def test_each_move_is_counted(job):
    stage = job(sft(batch_size=1)).stage(recomputed_layers=2, activations_on_host=True, streamed_layers=1)
    stage.optimiser.keep_moments_on_host()
    stage.device.take_counts()
    stage.update(1)
    counts = stage.device.take_counts()
    moments = 2 * sum(weight.nbytes for weight in stage.optimiser.weights)
    activations, layer = 2 * counts["computed_tokens"] * 64 * 4, 4 * stage.prepared.planner.work.shape.layer_parameters
    assert counts["download_bytes"] == moments + activations
    # For the forward pass, the recomputation and the backward pass, which do not all need every matrix.
    assert 2 * layer < counts["upload_bytes"] - moments - activations < 3 * layer
    assert min(counts["upload_seconds"], counts["download_seconds"]) > 0


def test_a_host_copy_keeps_every_kind_of_tensor_and_what_changed_on_the_device():
    tensors = [torch.randn(3, 5).T, torch.arange(7, dtype=torch.uint8), torch.tensor(0.5), torch.randn(999).half()]
    expected = [tensor + 1 for tensor in tensors]
    home = HostCopy([*tensors, tensors[0]], Device(CPU, "fp32"))
    with home.visiting(changing=True):
        for tensor in tensors:
            tensor.data = tensor + 1
    assert all(map(torch.equal, tensors, expected))
