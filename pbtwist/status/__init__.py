"""What the collector knows of its senders, backlogs and losses, for the page, the API and `pbtwist top`."""
