"""Planning a job file with no server."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn, cast

from onecard.client.credentials import default_home
from onecard.client.errors import ClientError
from onecard.client.job_file import HubSplit, Source, load_job
from onecard.client.launch import absolute
from onecard.client.records import Forecast
from onecard.pipeline.checks import CheckDataset, DatasetReport
from onecard.pipeline.data.files.records import MAX_FILE_BYTES
from onecard.pipeline.inputs import DataFile
from onecard.pipeline.protocol import Card, publish
from onecard.pipeline.spec import DataKind, EarlierJob, Part, parse_job
from onecard.server.checks import run_check
from onecard.server.hub_data import PinnedSplit, parse_split
from onecard.server.locating import locate
from onecard.server.models import Places
from onecard.server.pins import Pin, fresh_pin, last_pin
from onecard.server.planning import Planning, card_with
from onecard.store.cache import Cache
from onecard.store.card import Limits
from onecard.store.home import Home
from onecard.worker.devices import find_device


def plan_here(file: Path, *, memory: int | None, models: Sequence[Path], measure: bool) -> Forecast:
    planning = planning_of(file, card_with(memory, find_device().read(Limits())), models, last_pin)
    return cast(Forecast, planning.plan(measure=measure).model_dump(mode="json"))


def planning_of(file: Path, card: Card, model_folders: Sequence[Path], pin: Pin = fresh_pin) -> Planning:
    cache = _local_cache()
    datasets: dict[str, DataFile] = {}

    def register(source: Source | HubSplit) -> str:
        data = _file_of(source, cache)
        datasets[name := f"{len(datasets) + 1}-{data.name}"] = data
        return name

    job = parse_job(load_job(file, register))
    if uploaded := job.dataset_names() - datasets.keys():
        _no_uploads(min(uploaded))
    places = Places(folders=absolute(model_folders), pin=partial(pin, cache), beside=file.parent)
    inputs = locate(job, places, _no_earlier_jobs, datasets, cache.home)
    rows = {name: _count_rows(data, cache) for name, data in datasets.items()}
    return Planning(job=job, inputs=inputs, rows=rows, cards=[card], cache=cache)


def count_here(source: Source | HubSplit | str) -> dict[str, int]:
    """Its usable rows of each kind."""
    if isinstance(source, str):
        _no_uploads(source)
    cache = _local_cache()
    return {str(kind): rows for kind, rows in _count_rows(_file_of(source, cache), cache).items()}


def _local_cache() -> Cache:
    return Cache(Home(default_home().absolute()))


def _no_uploads(dataset_id: str) -> NoReturn:
    raise ClientError(f"{dataset_id} is a dataset on a server. To do without one, name the file itself.")


def _no_earlier_jobs(wanted: EarlierJob, part: Part) -> NoReturn:
    raise ClientError(f"{wanted.job} is a job on a server. To do without one, download its {part} and name the folder.")


def _file_of(source: Source | HubSplit, cache: Cache) -> DataFile:
    if isinstance(source, HubSplit):
        return _fetch(source, cache)
    return DataFile(path=source.path, name=source.path.name, columns=dict(source.columns))


def _fetch(wanted: HubSplit, cache: Cache) -> DataFile:
    split = PinnedSplit.of(parse_split(wanted.request), cache)
    entry = cache.fetched(split.key)
    if (file := entry.read()) and file.path.exists():
        return file
    cache.home.create()
    with TemporaryDirectory(dir=cache.home.cache) as folder:
        file = split.fetch(Path(folder), MAX_FILE_BYTES)
        publish(file.path, kept := entry.path.with_suffix(".data"))
    return entry.write(file.model_copy(update={"path": kept}))


def _count_rows(file: DataFile, cache: Cache) -> dict[DataKind, int]:
    entry = cache.rows(file)
    return entry.read() or entry.write(run_check(CheckDataset(file=file), DatasetReport).rows_by_kind)
