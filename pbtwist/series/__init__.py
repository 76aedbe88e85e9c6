"""Knows which rows are readings of the same thing, for both stores. docs/series.md gives the rules.

- `identity` finds each row's series, and `ordered` puts rows in order of series and time.
- `blocks` and `block_writer` keep such rows in a file. `compaction` makes blocks, when `upkeep` and `compactor` ask.
- `scanning` reads rows, and `counters` reads rates, from whatever mixture of raw rows and blocks a store has.
"""
