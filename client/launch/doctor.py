"""`onecard doctor`."""

from collections.abc import Iterator
from pathlib import Path
from typing import cast

from onecard.client.records import Finding
from onecard.worker.doctor import examine


def examine_here(home: Path) -> Iterator[Finding]:
    return (cast(Finding, finding.model_dump()) for finding in examine(home))
