"""Rows in Cassandra 5. docs/cassandra-layout.md shows the layout.

Importing the driver installs Twisted's default reactor, so choose a reactor before importing these modules.
"""
