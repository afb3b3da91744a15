"""Typed options, declared once, that give a script its flags, `--help` and TOML keys."""

from .groups import AdapterOptions, ControlOptions, TrainOptions, refuse_if
from .parser import option, parse_options

__all__ = ["AdapterOptions", "ControlOptions", "TrainOptions", "option", "parse_options", "refuse_if"]
