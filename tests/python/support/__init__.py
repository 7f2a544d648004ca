"""Oracles, samples and helpers that the tests share."""

from pathlib import Path

ROOT = Path(__file__).parents[3]
DATA = Path(__file__).parents[1] / "data"
