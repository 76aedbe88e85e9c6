"""A table of the embedded store at one moment. Each file is a bundle, and all its pieces together are one more."""

from collections.abc import Generator, Sequence
from pathlib import Path

import pyarrow as pa

from pbtwist.stores.contract import Bundle, Scan, Snapshot, StoreAway
from pbtwist.stores.embedded import chunks, files, recent
from pbtwist.stores.embedded.catalogue import Entry
from pbtwist.stores.embedded.chunks import Extent
from pbtwist.stores.embedded.files import File


class EmbeddedSnapshot(Snapshot):
    def __init__(
        self,
        folder: Path,
        entry: Entry,
        listed: Sequence[File],
        pieces: Sequence[tuple[Extent, bytes]],
        expired_until: int,
    ) -> None:
        self._folder, self._entry, self._pieces = folder, entry, pieces
        self._files = {file.bundle.id: file for file in listed}
        self.expired_until = expired_until
        self.bundles = [file.bundle for file in listed]
        if pieces:
            first, last, oldest, newest, rows, size = zip(*(extent for extent, _ in pieces), strict=True)
            self._recent = Extent(min(first), max(last), min(oldest), max(newest), sum(rows), sum(size))
            self.bundles.append(Bundle(f"t{entry.id}/{self._recent}", min(first), max(last), sum(rows), ready=False))

    def scan(self, raw: Sequence[Bundle], scan: Scan) -> Generator[pa.RecordBatch, None, None]:
        selection = chunks.ScanFilter(self._entry, scan, self.expired_until)
        try:
            for bundle in raw:
                if file := self._files.get(bundle.id):
                    yield from selection.apply(files.read(self._folder, file, selection), file.extent)
                elif wanted := [data for extent, data in self._pieces if selection.overlaps(*extent[:2])]:
                    tables = [selection.needed(recent.unpack(data), self._recent) for data in wanted]
                    yield from selection.apply([chunks.joined(tables)], self._recent)
        except files.Unreadable as error:
            raise StoreAway(str(error)) from None

    def open(self, block: Bundle) -> pa.NativeFile:
        return pa.OSFile(str(self._files[block.id].path(self._folder)))
