"""Turns trees whose names come with the data, as Cisco's and gNMI's do, into rows.

A dialect reads its messages a level at a time, and adds what it finds to a `Tree`: rows, and leaves that belong to
them. Both are arrays of numbers, which point into a list of names (`Paths`) and into arrays of values (`Values`).
`tagging` then decides which leaves tell series apart, and `pivot` turns the leaves into columns.
"""
