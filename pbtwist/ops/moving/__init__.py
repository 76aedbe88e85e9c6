"""`pbtwist move` copies the embedded store's rows to Cassandra. It runs in a process of its own, and all of it blocks.

A move keeps no list of what it has done, since compaction, retention and new rows would all outdate one. It asks the
destination which rows it has, and writes the others. Only the write that is under way is saved, so that the next
move can finish it.
"""
