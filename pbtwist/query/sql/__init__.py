"""Answers one read-only SQL statement from any store, with the same inputs and limits as Contrail's language.

`statement` has the steps in order. `syntax` has DuckDB parse the text, `guard` checks it, and `scopes` finds what each
name means. `narrowing` and `totals` then find what need not be read, and `stored` makes each table from an input.
`answers` runs it. Importing this package imports none of them, so that the client stays light.
"""
