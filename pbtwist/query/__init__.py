"""Answers Contrail's query language from any store. Nothing here knows of Twisted.

`request` reads a query, `plan` turns it into SQL over `inputs`, and `engine` runs that within limits. `errors`,
`fields`, `terms` and `times` import nothing heavy, as the command line uses them too.
"""
