"""The public import path of `load_idx`, for programs that use distamp as a library."""

from distamp.data.sources.idx import load_idx

__all__ = ["load_idx"]
