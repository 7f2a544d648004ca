"""Reads and writes models. Its public names are `tightbit.load` and `tightbit.save`.

The packages of the `models` extra are imported only where they are used.
"""
