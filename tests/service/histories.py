"""Jobs whose history a test writes, by the way that a stage and the worker do."""

from onecard.pipeline.protocol import Started, Stepped


def report(store, job, index, *events):
    folder = store.home.stage(job.id, job.stages[index].name)
    folder.path.mkdir(parents=True, exist_ok=True)
    for event in events:
        folder.append_event(event)
    store.history.ingest(job.id, index)


def steps_of(losses, *, after=0, steps=5000):
    yield Started(step=after, steps=steps)
    for step, loss in enumerate(losses, after + 1):
        yield Stepped(step=step, time=1000 + step, metrics={"seconds": 1, "loss": loss})
