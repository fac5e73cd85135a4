"""Keras imports matplotlib wherever it finds it, which would cost each rank of each test half a second."""

raise ImportError(__doc__)
