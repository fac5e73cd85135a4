"""What each of the two ranks of `distamp setup`'s closing check runs."""

import sys

from distamp.cluster.launch import init

if __name__ == "__main__":
    cluster = init()
    (total,) = cluster.sum([cluster.rank + 1.0])
    if (cluster.size, total) != (2, 3.0):
        sys.exit(f"expected 1 + 2 from two ranks, but got {total} from {cluster.size}")
