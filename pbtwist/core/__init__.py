"""The values that every part shares: rows, ids, batches, errors and durations. Nothing here does I/O."""
