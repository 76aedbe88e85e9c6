"""The settings, which come from a TOML file and flags. etc/pbtwist.toml explains each one."""
