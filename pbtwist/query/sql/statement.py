"""Turns a user's statement into one that DuckDB can run, and the inputs that it reads."""

import re
from collections.abc import Mapping

from pbtwist.query.errors import BadField, QueryError
from pbtwist.query.names import nearest, shortest_tails
from pbtwist.query.session import Session
from pbtwist.query.sql import guard
from pbtwist.query.sql.catalogue import Catalogue
from pbtwist.query.sql.lookups import Lookup
from pbtwist.query.sql.narrowing import Narrowing
from pbtwist.query.sql.relations import LookupTable, Supplied
from pbtwist.query.sql.scopes import Binder
from pbtwist.query.sql.stored import Stored
from pbtwist.query.sql.sums import PLAIN_SUM, SumsRewriter, has_plain_sum
from pbtwist.query.sql.syntax import Writer, parse, quoted, without_gaps
from pbtwist.query.sql.totals import TotalsRewriter

_NO_COLUMN = re.compile(r'(?:Referenced column|does not have a column named|^Column) "(.*?)"(?: not found| does not|$)')
_HINTS = {
    "Overflow in subtraction of UINT": "an unsigned field can't go below 0, so cast it first, as in x::HUGEINT - y",
    **dict.fromkeys(["(VARCHAR)", "VARCHAR and type"], "to take text as a number, cast it, as in x::DOUBLE"),
}


class Statement:
    def __init__(self, text: str, lookups: Mapping[str, Lookup], now: int) -> None:
        self._text, self._lookups, self._now = text, lookups, now
        self._supplied: list[Supplied] = []

    def prepare(self, session: Session) -> str:
        """Give the session all that the statement reads, and return the SQL to run there."""
        db, now = session.db, self._now
        db.execute("BEGIN TRANSACTION READ ONLY")  # That also has now() stand still.
        functions, query = guard.Functions.of(db), parse(db, self._text)
        guard.check(query, functions)
        catalogue = Catalogue(session.series, self._lookups, writer := Writer(db), now)
        self._supplied = catalogue.supplied
        binder = Binder(writer, catalogue.table, catalogue.function, session.job.check)
        binder.query(query, {}, None)

        if has_plain_sum(binder.scopes, functions.aggregates):
            session.job.warnings_by_counter[""] = [PLAIN_SUM]
        narrowing = Narrowing(writer)
        for scope in binder.scopes:
            narrowing.survey(scope)
        totals = [TotalsRewriter(scope, writer, functions.aggregates) for scope in binder.scopes]
        sums = [SumsRewriter(scope, writer, functions.aggregates) for scope in binder.scopes]
        for item, title in binder.titles:
            item["alias"] = title().replace("count_star()", "count(*)")
        stored = [each for each in self._supplied if isinstance(each, Stored)]
        for table in stored:
            table.open(narrowing.wanted(table), now)
        narrowing.remove_times()
        for own in totals:
            own.use()
        for added in sums:
            added.use()

        for table in stored:
            writer.gaps[table.gap] = f"({table.sql()})"
            table.supply(session)
        for each in self._supplied:
            if isinstance(each, LookupTable):
                each.supply(db)
        return writer.statement(query)

    def explained(self, error: Exception) -> QueryError:
        """Reword one of DuckDB's errors, which quotes the statement as it was changed, and knows only some columns."""
        message = without_gaps(str(error).partition("\n\nLINE ")[0].partition(" Error: ")[2] or str(error))
        first, _, rest = message.partition("\n")
        if missing := _NO_COLUMN.search(first):
            known = {name for each in self._supplied for name in shortest_tails(each.columns).values()}
            known |= {name.rpartition(".")[2] for name in re.findall(r'"([^"]+)"', rest)} - {"..."}
            listed = "".join(f"\n  {quoted(name) if '.' in name else name}" for name in nearest(missing[1], known))
            hint = "; text goes in 'single quotes'" if not listed else f"; the nearest are:{listed}"
            return BadField(f"there is no column {missing[1][:300]!r}{hint}")
        hints = "".join(f"\n{hint}" for words, hint in _HINTS.items() if words in first)
        return QueryError("\n".join([first[:1000], *rest[:600].splitlines()[:4]]).strip() + hints)
