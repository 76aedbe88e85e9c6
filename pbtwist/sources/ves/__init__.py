"""The source that takes VES events, and routes each to the sinks of its domain."""
