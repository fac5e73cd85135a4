"""The commands' check for their optional libraries."""

from distamp.extras import require_extra

__all__ = ["require_extra"]
