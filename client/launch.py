"""The commands that start the rest of onecard on this machine. They import it late, as it may not be installed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from onecard.client.errors import ClientError
from onecard.client.job_file import Source, load_job
from onecard.client.progress import progress
from onecard.client.records import Stage
from onecard.client.screen import Screen
from onecard.client.wording import result_folder

if TYPE_CHECKING:
    from onecard.pipeline.protocol import Card, CheckJob
    from onecard.worker.standalone import News


@contextmanager
def server_extra() -> Iterator[None]:
    """Around code that uses the rest of onecard: its absence, and its refusals, become the client's errors."""
    from onecard.pipeline.errors import JobError

    try:
        yield
    except ModuleNotFoundError as error:
        raise ClientError(f'This command needs {error.name}. In the checkout, run: pip install ".[server]"') from None
    except JobError as error:
        raise ClientError(str(error)) from None


@server_extra()
def serve(home: Path, *, host: str, port: int, memory: int | None, models: Sequence[Path]) -> None:
    from onecard.server.supervisor import ServeOptions, Supervisor

    Supervisor(ServeOptions(home=home.resolve(), host=host, port=port, memory=memory, models=_absolute(models))).run()


@server_extra()
def run(file: Path, output: Path, screen: Screen, *, memory: int | None, models: Sequence[Path]) -> Path:
    """Check a job file and run its stages here. Returns the result's folder."""
    from onecard.pipeline.protocol import JobReport
    from onecard.server.checks import run_check
    from onecard.worker.local import LocalLauncher
    from onecard.worker.standalone import run_stages

    if output.exists() and any(output.iterdir()):
        raise ClientError(f"{output} is not empty, and is never overwritten. Choose another --output.")
    launcher = LocalLauncher(memory)
    check = _check_of(file, launcher.probe(), _absolute(models))
    screen.say(f"Checking the job. It will run on the {check.card.name}.")
    report = run_check(check, JobReport)
    for note in report.notes:
        screen.say(f"note: {note}", "yellow")

    job = report.job
    stages = [
        Stage(
            name=job.stage_name(i), kind=stage.kind, status="queued", step=0, steps=steps, metrics={}, eta_seconds=None
        )
        for i, (stage, steps) in enumerate(zip(job.stages, report.steps, strict=True))
    ]
    with progress(screen) as show, closing(run_stages(job, check.inputs, launcher, output.resolve())) as news:
        for index, item in news:
            _advance(stages[index], item, screen)
            show(stages)
    return output / result_folder(stages)


def _check_of(file: Path, card: "Card", model_folders: Sequence[Path]) -> "CheckJob":
    from onecard.pipeline.protocol import CheckJob, DataFile, Inputs
    from onecard.pipeline.spec import parse_job
    from onecard.server.models import resolve_model

    datasets: dict[str, DataFile] = {}

    def register(source: Source) -> str:
        name = f"{len(datasets) + 1}-{source.path.name}"
        datasets[name] = DataFile(path=source.path, name=source.path.name, columns=dict(source.columns))
        return name

    def locate(model: str) -> str:
        # With no server there is nobody to keep out, so any folder will do.
        folder = file.parent / model
        return str(folder.resolve()) if folder.is_dir() else resolve_model(model, model_folders)

    job = parse_job(load_job(file, register))
    if uploaded := job.dataset_names() - datasets.keys():
        raise ClientError(f"{min(uploaded)} is a dataset on a server. To run without one, name the file itself.")
    inputs = Inputs(datasets=datasets, models={name: locate(name) for name in job.model_names()})
    return CheckJob(job=job, inputs=inputs, card=card)


def _advance(stage: Stage, item: "News", screen: Screen) -> None:
    from onecard.pipeline.protocol import Failed, Noted, Order, Result, Stepped

    match item:
        case Order():
            stage["status"] = "running"
        case Stepped():
            stage["step"], stage["metrics"] = item.step, item.metrics
            stage["eta_seconds"] = (stage["steps"] - item.step) * item.metrics["seconds"]
        case Noted():
            screen.say(f"{stage['name']}: {item.message}", "yellow")
        case Failed():
            stage["status"] = "failed"
        case Result():
            stage["status"], stage["metrics"] = "succeeded", stage["metrics"] | item.metrics


def _absolute(folders: Sequence[Path]) -> list[Path]:
    """Without following links, so that a folder keeps the name by which people know it."""
    return [Path(os.path.normpath(folder.absolute())) for folder in folders]
