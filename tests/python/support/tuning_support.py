"""Puts chosen entries in the tuning table, without any timing."""

from tightbit._functional import explain
from tightbit._functional.operands import op_arguments
from tightbit._tuning import cache
from tightbit._tuning.cache import Slot, Winner


def plan(x, w, **options):
    return explain.plan(op_arguments(x, w, **options))


def slot(x, w, **options):
    return Slot(**plan(x, w, **options).slot)


def winner(choice):
    return Winner(choice.kernel, choice.configuration)


def force(x, w, index=-1, **options):
    """Makes that choice the winner, as `tune` would. The last is the generic kernel."""
    choice = plan(x, w, **options).choices[index]
    cache.remember({slot(x, w, **options): winner(choice)})
    return choice
