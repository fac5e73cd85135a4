import hashlib

import numpy as np


def values_of(variables):
    return [np.array(variable.numpy()) for variable in variables]


def bits_of(variables):
    return hashlib.sha256(b"".join(value.tobytes() for value in values_of(variables))).hexdigest()


def is_same_everywhere(cluster, variables):
    return len(set(cluster.gather(bits_of(variables)))) == 1
