"""What imitates HV-VES, and nothing else: its settings files, its key stores and its metric names."""
