"""Puts chosen entries in the tuning table, without any timing."""

from tightbit import _choices, _operands, _tuning_file
from tightbit._tuning_file import Slot, Winner


def plan(x, w, **options):
    return _choices.plan(_operands.product_arguments(x, w, **options))


def slot(x, w, **options):
    return Slot(**plan(x, w, **options).slot)


def winner(choice):
    return Winner(choice.kernel, choice.configuration)


def force(x, w, index=-1, **options):
    """Makes that choice the winner, as `tune` would. The last is the generic kernel."""
    choice = plan(x, w, **options).choices[index]
    _tuning_file.remember({slot(x, w, **options): winner(choice)})
    return choice
