"""A module for each convention of quantized checkpoints. `awq` is a short one to copy.

Its `reader` takes the checkpoint's `Settings` (`_core/settings.py`). Every setting must be applied,
listed as harmless, or refused by `Settings.finish`. It returns a function from one layer's tensors,
a `Parts` (`parts.py`), to a `Layer` (`../_layer.py`). A scale that divides is inverted on the way.

`own` and `gguf` open whole files instead. `stacked` cuts stacks of experts into layers for any
reader. `gate_and_up` and `stacked_scales` undo what some writers do to experts, and
`shared_settings` serves several.
"""
