"""Workloads through onecard and then through TRL, on random weights: `python -m benchmarks.speed ppo-7b`."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.harness import GIB, Measured, StageFailed, measure, orders, this_card
from benchmarks.peer.launching import measure_peer, peer_name
from benchmarks.random_models import SHAPES, build_apart
from benchmarks.workloads import Workload, workloads
from onecard.pipeline.protocol import Card, StageFolder

WARM_UP_STEPS = 2


def steady(run: Measured, metric: str) -> float:
    return statistics.fmean(step[metric] for step in run.steps[WARM_UP_STEPS:])


def report(side: str, run: Measured, work_a_step: float, unit: str) -> float:
    rate = work_a_step / steady(run, "seconds")
    memory = f"{run.device_bytes / GIB:.2f} GiB on the device, " * bool(run.device_bytes)
    memory += f"{run.host_bytes / GIB:.1f} GiB on the host" + f", out of memory {run.redone} times" * bool(run.redone)
    print(f"  {side}: {rate:,.2f} {unit}/s, {memory}, first step done at {run.start_up_seconds:.0f} s", flush=True)
    return rate


def report_passes(run: Measured) -> None:
    phases = (f"{name[:-8]} {steady(run, name):.2f} s" for name in run.steps[-1] if name.endswith("_seconds"))
    print(
        f"    {steady(run, 'computed_tokens') / steady(run, 'tokens'):.2f} forward passes a token;", ", ".join(phases)
    )


def compare(workload: Workload, model: Path, folder: Path, card: Card, *, with_peer: bool) -> float | None:
    """onecard's speed over the peer's, if that ran."""

    def stages(side: str, changes: dict) -> list[StageFolder]:
        *earlier, last = workload.stages
        job = {"model": str(model), "template": "none", "stages": [*earlier, last | changes]}
        return orders(job | workload.settings, folder / side, card)[0]

    *_, ours = map(measure, stages("onecard", {}))
    batch_size = workload.stages[-1]["batch_size"]
    each = steady(ours, "tokens") / batch_size if workload.unit == "tokens" else 1
    rate = report("onecard", ours, each * batch_size, workload.unit)
    report_passes(ours)
    if not with_peer:
        return None
    last = stages("trl", workload.peer_stage)[-1]  # For speed, an untrained reward model will do.
    job = last.read_order().job
    try:
        peer_rate = report(peer_name(job), measure_peer(last), each * job.stages[-1].batch_size, workload.unit)
    except StageFailed as failure:
        if not failure.out_of_memory:
            raise
        print(f"  {peer_name(job)}: out of memory")
        return None
    return rate / peer_rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=list(workloads(Path(), 1)))
    parser.add_argument("--shape", choices=list(SHAPES), help="in place of the workload's; 'tiny' rehearses on a CPU")
    parser.add_argument("--memory", type=float, default=11, help="GiB, with onecard's CUDA context and without TRL's")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=1, help="of each side in turn, for a machine whose speed varies")
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    parser.add_argument("--weights", type=Path, help="a folder that keeps the random weights between runs")
    arguments = parser.parse_args()

    card = this_card(arguments.memory)
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.workloads:
            shape = arguments.shape or workloads(Path(), 1)[name].shape
            model = (arguments.weights or Path(scratch)).resolve() / shape
            classifier = model.with_name(f"{shape}-classifier")
            build_apart([(shape, model, False), *[(shape, classifier, True)] * name.endswith("visitor")])
            print(f"{name}: {shape} on {card.name}, within {arguments.memory} GiB")
            workload = workloads(classifier, arguments.steps)[name]
            folders = (Path(scratch, f"{name}-{number}") for number in range(arguments.rounds))
            ratios = [compare(workload, model, folder, card, with_peer=not arguments.alone) for folder in folders]
            if ratios := sorted(filter(None, ratios)):
                print(f"  ratio: {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})", flush=True)


if __name__ == "__main__":
    main()
