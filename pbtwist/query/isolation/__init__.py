"""Runs users' SQL in child processes, where the operating system limits its memory and it can be killed.

DuckDB builds each string or list outside its own limit of memory, and can't be interrupted meanwhile. `children` is the
collector's side, `child` is the program, and `channel` carries their messages.

A new child says when it is `ready`. Until then, its standard error goes to the collector, to show why it failed.

The collector sends calls of a `Database`. Until the child has answered the last of them with `done` or `failed`, it may
send a `batch` of the result, or `pull` a table's rows. Before the collector answers a pull, it may call for a `test`.
"""
