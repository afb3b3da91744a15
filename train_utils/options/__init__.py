"""Typed options, declared once, that give a script its flags, `--help` and TOML keys."""

from .adapter import ADAPTER_SHAPE
from .class_images import ClassOptions
from .parser import parse_options
from .scripts import AdapterOptions, ControlOptions, TrainOptions, refuse_if
from .specs import When, option

__all__ = [
    "ADAPTER_SHAPE",
    "AdapterOptions",
    "ClassOptions",
    "ControlOptions",
    "TrainOptions",
    "When",
    "option",
    "parse_options",
    "refuse_if",
]
