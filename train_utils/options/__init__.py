"""Typed options, declared once, that give a script its flags, `--help` and TOML keys."""

from .parser import parse_options
from .scripts import AdapterOptions, ControlOptions, TrainOptions, refuse_if
from .specs import option

__all__ = ["AdapterOptions", "ControlOptions", "TrainOptions", "option", "parse_options", "refuse_if"]
