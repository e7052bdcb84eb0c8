"""The files that finished stages list in their results. Nothing else in a job's folder is served."""

from fastapi import APIRouter
from fastapi.responses import FileResponse

from onecard.pipeline.protocol import Artifact
from onecard.server.context import OwnJob, TheService
from onecard.server.pages import DEFAULT_LIMIT, Limit, Page
from onecard.store.errors import NotFound
from onecard.store.tables import JobRow

router = APIRouter(prefix="/v1/jobs/{job_id}/artifacts")


@router.get("")
def list_artifacts(job: OwnJob, after: str = "", limit: Limit = DEFAULT_LIMIT) -> Page[Artifact]:
    return Page.of((artifact for path, artifact in sorted(_artifacts(job).items()) if path > after), limit)


@router.get("/{path:path}")
def get_artifact(path: str, job: OwnJob, service: TheService) -> FileResponse:
    artifact = _artifacts(job).get(path)
    if artifact is None:
        raise NotFound(f"{job.id} has no artifact {path!r}. A stage's files are listed once it has finished.")
    file = service.store.home.job(job.id) / artifact.path
    if not file.exists():
        raise NotFound(f"{path} has been removed from the server's disk. Submit the job again to make it anew.")
    headers = {"ETag": f'"{artifact.sha256}"'}
    return FileResponse(file, headers=headers, media_type="application/octet-stream", filename=file.name)


def _artifacts(job: JobRow) -> dict[str, Artifact]:
    return {artifact.path: artifact for stage in job.stages if stage.result for artifact in stage.result.artifacts}
