"""A model that shares all with another, but calls only one of its layers."""

from torch.nn import Module, ModuleList


def with_one_layer(module: Module, layer: Module) -> Module:
    """The modules on the way to the list that holds `layer` are shallow copies."""
    if type(module) is ModuleList and layer in module._modules.values():
        return ModuleList([layer])
    children = {
        name: with_one_layer(child, layer)
        if child is not None and layer in child.modules()
        else child
        for name, child in module._modules.items()
    }
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=children)
    return twin
