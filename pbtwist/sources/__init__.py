"""Sources take frames from senders, and put them in an Inlet. docs/architecture.md says how to add one."""
