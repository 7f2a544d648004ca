"""`tightbit tune`: the fastest configurations for a model's layers."""
