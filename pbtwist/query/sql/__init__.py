"""Answers one read-only SQL statement from any store, with the same inputs and limits as Contrail's language."""
