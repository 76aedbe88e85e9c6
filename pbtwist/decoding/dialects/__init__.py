"""The ways in which messages become rows. docs/architecture.md says how to add one."""
