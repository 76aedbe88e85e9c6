"""Implements `pbtwist.client.Sender` and `pbtwist.ves.Sender`. Nothing here needs Twisted or Arrow."""
