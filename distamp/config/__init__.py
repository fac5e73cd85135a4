"""The typed config and the ways to give it. Nothing here imports TensorFlow, so errors come at once."""

from distamp.config.command_line import Command, parse_command_line
from distamp.config.loading import load_config
from distamp.config.schema import Config

__all__ = ["Command", "Config", "load_config", "parse_command_line"]
