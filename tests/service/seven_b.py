"""A 7B job and the cards that it meets, as the planner sees them: no weights, and no GPU."""

from onecard.pipeline.checks import JobReport
from onecard.pipeline.inputs import Inputs
from onecard.pipeline.memory.facts import Facts, Shape
from onecard.pipeline.memory.footprint import GIB
from onecard.pipeline.memory.forecast import forecast
from onecard.pipeline.spec import parse_job
from onecard.store.card import CardReading, Holder
from onecard.store.jobs import Submission

SHAPE = Shape(
    family="llama",
    layers=32,
    hidden=4096,
    heads=32,
    head_width=128,
    kv_heads=32,
    vocabulary=32_000,
    positions=4096,
    projections=((4096, 4096),) * 4 + ((4096, 11_008),) * 2 + ((11_008, 4096),),
    parameters=6_738_415_616,
    embedding_parameters=131_072_000,
    output_parameters=131_072_000,
    stored_bytes=2,
    packable=True,
)
FACTS = Facts(shapes={"m": SHAPE}, rows={"d": 160})
STAGES = [{"kind": "sft", "data": "d"}, {"kind": "merge"}]
SPEC = parse_job({"model": "m", "precision": "fp16", "quantization": "nf4", "stages": STAGES})


def card(taken=0.0, *, host_free=12.0, budget=11.0):
    """An 11 GiB card, of which a game has taken some. In GiB."""
    return CardReading(
        device="cuda",
        name="2080 Ti",
        capability=(7, 5),
        budget_bytes=int(budget * GIB),
        host_bytes=14 * GIB,
        headroom_bytes=0,
        total_bytes=11 * GIB,
        free_bytes=int((11 - taken) * GIB),
        host_free_bytes=int(host_free * GIB),
        processes=[Holder(pid=4242, name="game", bytes=int(taken * GIB))] if taken else [],
    )


def queue(store, spec=SPEC, *, owner="admin", key=None, models=None, datasets=None, inputs=None, on=None, **options):
    return store.jobs.add(
        Submission(owner=owner, job=spec, idempotency_key=key, **options),
        inputs or Inputs(datasets=datasets or {}, models=models or {}),
        JobReport(job=spec, facts=FACTS, notes=[]),
        forecast(spec, FACTS, on or card(), store.paces.of(card().name)),
    )
