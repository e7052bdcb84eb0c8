"""Has the pipeline look at a file or a job, in a limited process: what users send is never parsed in this one."""

import signal
import sys
import time
from contextlib import AbstractContextManager, suppress
from functools import cache
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, TypeVar

import psutil
from pydantic import TypeAdapter

from onecard.pipeline.checks import Answer, Check, DatasetReport, JobReport, ModelsReport, Refusal
from onecard.pipeline.data.template_limits import LAST_SECONDS, runaway
from onecard.pipeline.environment import offline_environment
from onecard.pipeline.errors import JobError
from onecard.server.forks import Fork, Forks

TIME_LIMIT_SECONDS = 600
MEMORY_LIMIT = 8 * 2**30
POLL_SECONDS = 0.2
MODEL_MODULES = ("onecard.pipeline.preparation", "onecard.pipeline.suitability")

Report = TypeVar("Report", DatasetReport, JobReport, ModelsReport)
_ANSWER: TypeAdapter[Answer] = TypeAdapter(Answer)


class CheckCrashed(JobError):
    """The fault is more likely the server's than the user's."""


def run_check(check: Check, expected: type[Report], *, seconds: float = TIME_LIMIT_SECONDS) -> Report:
    """Raises JobError with the pipeline's reason, if it refuses."""
    subject = "model" if check.check == "models" else check.check
    forks = _forks(with_models=subject != "dataset")
    # In an empty folder, no file can be taken for a name in a model's config.
    with TemporaryDirectory() as empty, TemporaryFile() as request, TemporaryFile() as said, TemporaryFile() as errors:
        request.write(check.model_dump_json().encode())
        request.seek(0)
        with forks.run(empty, request, said, errors) as fork:
            status = _await(fork, subject, seconds)
        if status == -signal.SIGPROF:
            raise runaway(f"took over {LAST_SECONDS:g} s")
        if status:
            complaints = _content(errors)
            cause = complaints.decode(errors="replace").strip().rpartition("\n")[2] or "The server's log may say why."
            sys.stderr.buffer.write(complaints)
            raise CheckCrashed(f"The check of this {subject} crashed with status {status}. {cause}")
        answer = _ANSWER.validate_json(_content(said))
    if isinstance(answer, Refusal):
        raise JobError(answer.message)
    assert isinstance(answer, expected)
    return answer


def get_ready_for_jobs() -> None:
    """Importing torch takes seconds, which the next submission would otherwise wait for."""
    _forks(with_models=True).wake()


def without_torch() -> AbstractContextManager[None]:
    """For work that has more use for those 400 MB. A job's check meanwhile only takes longer."""
    return _forks(with_models=True).resting()


def _forks(*, with_models: bool) -> Forks:
    """An upload's check needs no torch."""
    return _forks_in(frozenset((offline_environment() | {"CUDA_VISIBLE_DEVICES": ""}).items()), with_models)


@cache
def _forks_in(environment: frozenset[tuple[str, str]], with_models: bool) -> Forks:
    """Libraries read the environment as they load, so it is part of the key."""
    return Forks(["onecard.pipeline.preflight", *MODEL_MODULES * with_models], dict(environment))


def _content(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _memory_of(pid: int) -> int:
    """The kernel's own limits would count the weights that a check maps and never reads."""
    with suppress(psutil.NoSuchProcess):
        memory = psutil.Process(pid).memory_info()
        return memory.rss - memory.shared
    return 0


def _await(fork: Fork, subject: str, seconds: float) -> int:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        if (status := fork.wait(min(left, POLL_SECONDS))) is not None:
            return status
        if fork.pid and _memory_of(fork.pid) > MEMORY_LIMIT:
            raise JobError(
                f"Checking this {subject} took over {MEMORY_LIMIT / 2**30:g} GiB of memory. "
                "Use less data, or see that the sizes in the model's config are right."
            )
    raise JobError(f"Checking this {subject} took over {seconds:g} s. Use less data, or try again later.")
