"""A stand-in for compaction, whose blocks are a JSON list of one column's values."""

import json
import secrets

from pbtwist.stores.cassandra import compacting
from pbtwist.stores.contract import NewBlock, Scan
from tests.stores.support import TABLE, N


class Compactor:
    def __init__(self, driven, folder, variant="v", table=TABLE, column=N):
        self.write, self.retract, self.store = driven.write, driven.retract, driven._store
        self.folder, self.variant, self.table, self.column = folder, variant, table, column

    def snapshot(self, **limits):
        return self.store.snapshot(self.table, self.variant, **limits)

    def bundles(self, **limits):
        with self.snapshot(**limits) as snapshot:
            return snapshot.bundles

    def kinds(self):
        return sorted("block" if each.header else "scattered" if each.scattered else "raw" for each in self.bundles())

    def values(self, bundles=None):
        with self.snapshot() as snapshot:
            bundles = snapshot.bundles if bundles is None else bundles
            batches = snapshot.scan([each for each in bundles if not each.header], Scan(self.table, [self.column]))
            found = [value for batch in batches for value in batch[0].to_pylist()]
            return sorted(
                found + [n for each in bundles if each.header for n in json.loads(snapshot.open(each).read())]
            )

    def make(self, old, content=None):
        values = self.values(old)
        (path := self.folder / secrets.token_hex()).write_bytes(content or json.dumps(values).encode().ljust(200_000))
        times = min(each.first for each in old), max(each.last for each in old)
        return NewBlock(path, self.variant, b"header", len(values), times, (0, 0))

    def compact(self, old=None, content=None):
        old = old or self.bundles()
        self.store.replace(self.table, old, [self.make(old, content)])

    def sweep(self, grace=0):
        """Delete what a listing finds unused, without waiting for the usual time."""
        self.bundles()
        compacting.sweep(self.store._connection, self.store._listings, grace)
