"""Quantizes a model's layers by what they do to its outputs on some inputs."""
