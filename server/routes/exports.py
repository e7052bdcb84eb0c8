"""A job's metrics, or a stage's files, as one download."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from onecard.server.context import ReadableJob, TheService, stage_named
from onecard.server.metric_files import csv_parts, tensorboard_files
from onecard.server.zipping import zipped
from onecard.store.errors import NotFound

router = APIRouter(prefix="/v1/jobs/{job_id}", default_response_class=Response)

CSV, ZIP = "text/csv", "application/zip"
PART_BYTES = 2**20


def _answers_with(media_type: str) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {media_type: {}}}}


@router.get("/metrics.csv", responses=_answers_with(CSV))
def export_csv(job: ReadableJob, service: TheService) -> StreamingResponse:
    return _download(csv_parts(service.store.history, job), CSV, f"{job.id}-metrics.csv")


@router.get("/tensorboard.zip", responses=_answers_with(ZIP))
def export_tensorboard(job: ReadableJob, service: TheService) -> StreamingResponse:
    files = tensorboard_files(service.store.history, job)
    return _download(zipped(files, ZIP_DEFLATED), ZIP, f"{job.id}-tensorboard.zip")


@router.get("/artifacts.zip", responses=_answers_with(ZIP))
def export_stage(job: ReadableJob, service: TheService, stage: str) -> StreamingResponse:
    result, folder = stage_named(job, stage).result, service.store.home.job(job.id)
    paths = [artifact.path for artifact in result.artifacts] if result else []
    if not paths or not all((folder / path).exists() for path in paths):
        raise NotFound(f"{stage} of {job.id} has not finished, or its files have been removed from the server's disk.")
    files = ((path, _parts(folder / path)) for path in paths)
    return _download(zipped(files, ZIP_STORED), ZIP, f"{job.id}-{stage}.zip")


def _parts(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while part := file.read(PART_BYTES):
            yield part


def _download(parts: Iterator[str] | Iterator[bytes], media_type: str, name: str) -> StreamingResponse:
    return StreamingResponse(
        parts, media_type=media_type, headers={"Content-Disposition": f'attachment; filename="{name}"'}
    )
