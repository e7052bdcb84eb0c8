"""A zip file that is sent while it is made, so that neither memory nor the disk has to hold it."""

import io
import time
from collections.abc import Iterable, Iterator
from zipfile import ZipFile, ZipInfo

Member = tuple[str, Iterable[bytes]]
"""A path, and its content in parts."""


class Outbox(io.BytesIO):
    """What has been written and not yet sent. It says that it cannot seek, so that no writer goes back."""

    def take(self) -> bytes:
        content = self.getvalue()
        super().seek(0)
        self.truncate()
        return content

    def tell(self) -> int:
        raise io.UnsupportedOperation


def zipped(members: Iterable[Member], compression: int) -> Iterator[bytes]:
    outbox = Outbox()
    with ZipFile(outbox, "w") as archive:
        for path, parts in members:
            entry = ZipInfo(path, time.localtime()[:6])
            entry.compress_type, entry.external_attr = compression, 0o100644 << 16
            with archive.open(entry, "w", force_zip64=True) as member:
                for part in parts:
                    member.write(part)
                    yield outbox.take()
    yield outbox.take()
