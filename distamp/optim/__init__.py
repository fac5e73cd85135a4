"""How a gradient travels: start at distributed.py."""
