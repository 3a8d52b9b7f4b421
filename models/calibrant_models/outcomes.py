"""Labels as integer codes.

A code from 0 is the class (for a binary variable, 0 is no and 1 is yes). UNKNOWN says nothing, and the
codes below it each rule out one class, which is all that "that answer was wrong" tells.
"""

import numpy as np

from calibrant_kernels.arrays import Bools, Floats, Ints

UNKNOWN = -1
BINARY_CLASSES = ("no", "yes")


def ruled_out(codes: Ints) -> Ints:
    """The codes for "not this class"; and, given those, the classes."""
    return np.asarray(UNKNOWN - 1 - codes)


def named_classes(codes: Ints) -> Ints:
    """The class that each code names, whether as right or as ruled out."""
    return np.where(codes >= 0, codes, ruled_out(codes))


def indicators(codes: Ints, width: int) -> Bools:
    """In the layout of a variable's probabilities: whether the label is each class or, if binary, yes."""
    return np.asarray(codes[:, None] == (np.arange(width) if width > 1 else 1))


def possible_classes(codes: Ints, classes: int) -> Bools:
    column, every = codes[:, None], np.arange(classes)
    return np.asarray(np.where(column >= 0, column == every, ruled_out(column) != every))


def both_sides(p: Floats) -> Floats:
    """One column a class: a binary variable's single column becomes (no, yes)."""
    return np.hstack([1 - p, p]) if p.shape[1] == 1 else p


def all_logits(z: Floats) -> Floats:
    """One logit a class: a binary z is the softmax of (0, z)."""
    return np.hstack([np.zeros_like(z), z]) if z.shape[1] == 1 else z


def label_losses(p: Floats, codes: Ints) -> Floats:
    """Each row's log loss: minus the log of the mass on the classes that its label allows."""
    p = both_sides(p)
    return np.asarray(-np.log(np.maximum((p * possible_classes(codes, p.shape[1])).sum(axis=1), 1e-300)))
