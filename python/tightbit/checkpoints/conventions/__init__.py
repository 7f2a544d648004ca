"""One module for each convention in safetensors files.

Each has a `reader`, which checks the checkpoint's settings and returns a function from a layer's
tensors to a `Layer`, whose scales all multiply. Every setting is applied, listed as harmless, or
refused by `Settings.finish`.
"""
