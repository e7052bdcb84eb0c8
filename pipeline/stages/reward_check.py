"""What stops a night of training that could not have helped."""

from onecard.pipeline.errors import JobError
from onecard.pipeline.kept import Kept
from onecard.pipeline.memory.workload import Judge
from onecard.pipeline.protocol import Noted, StageFolder
from onecard.pipeline.spec import Classifier
from onecard.pipeline.stages.sources import Sources

ENOUGH_PAIRS = 50
"""With fewer held out, even a good reward model could be chance. Its own stage warns of that."""


def require_better_than_chance(sources: Sources, judge: Judge) -> None:
    """Of a reward model that this job or an earlier one trained."""
    if isinstance(judge.reward, Classifier):
        return
    folder = sources.folder(judge.learnt.newest).parent
    kept = Kept.read(folder)
    metrics = found.metrics if (found := kept or StageFolder(folder).read_result()) else {}
    which = f"step {kept.step:,}" if kept else folder.name
    if kept and "eval_pairs" not in metrics:
        message = (
            f"The reward model of {which} was never measured on held-out pairs, so it may be no better than chance. "
            "Let its stage end, or give that stage 'eval_every'."
        )
        sources.context.folder.append_event(Noted(level="warning", message=message))
    if metrics.get("eval_pairs", 0) >= ENOUGH_PAIRS and metrics["eval_accuracy_low"] <= 0.5:
        raise JobError(
            f"The reward model of {which} gets {metrics['eval_accuracy']:.1%} of {metrics['eval_pairs']:,.0f} "
            f"held-out pairs right (95% interval {metrics['eval_accuracy_low']:.1%} to "
            f"{metrics['eval_accuracy_high']:.1%}), which could be chance, so the policy would learn only its noise. "
            "Check that 'chosen' is the better reply, or train it longer or on more pairs. "
            "'guards: false' goes on anyway."
        )
