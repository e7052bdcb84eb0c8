"""From an order to the code for its kind of stage."""

import shutil
from collections.abc import Callable
from functools import partial
from typing import Any

from onecard.pipeline.preparation import Prepared
from onecard.pipeline.protocol import Result
from onecard.pipeline.spec import ApplyDelta, Evaluate, Merge
from onecard.pipeline.stages.apply_delta import apply_delta
from onecard.pipeline.stages.context import Context
from onecard.pipeline.stages.dpo import DpoStage
from onecard.pipeline.stages.evaluate import evaluate
from onecard.pipeline.stages.grpo import GrpoStage
from onecard.pipeline.stages.merge import MergeStage
from onecard.pipeline.stages.ppo import PpoStage
from onecard.pipeline.stages.reward import RewardStage
from onecard.pipeline.stages.sft import SftStage
from onecard.pipeline.stages.training import TrainingStage, train

ALGORITHMS: dict[str, Callable[[Context, Any, Prepared], TrainingStage]] = {
    "sft": SftStage,
    "reward": RewardStage,
    "dpo": DpoStage,
    "ppo": PpoStage,
    "grpo": GrpoStage,
}


def run(context: Context) -> Result:
    """Runs the stage in this process. A result is never overwritten: a stage that has one is done."""
    if result := context.folder.read_result():
        return result
    match stage := context.order.job.stages[context.order.index]:
        case ApplyDelta():
            result = apply_delta(context, stage)
        case Evaluate():
            result = evaluate(context, stage)
        case Merge():
            result = MergeStage(context, stage).run()
        case _:
            result = train(context, stage, partial(ALGORITHMS[stage.kind], context, stage))
    if not any(isinstance(later, Evaluate) for later in context.order.job.stages[context.order.index + 1 :]):
        shutil.rmtree(context.folder.tokens, ignore_errors=True)
    context.folder.write_result(result)
    return result
