"""A year in a few minutes: does a collector stay the same size once its retention has been reached?

The real journal, decoder, embedded store, compactor and query engine run on a simulated clock.
"""
