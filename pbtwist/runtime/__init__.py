"""What components run on: their life cycle, threads, ports, TLS, metrics and the data folder."""
