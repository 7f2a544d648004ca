"""The decode steps of `generate`: bound once, and on a GPU replayed as a graph."""
