"""Measurements of speed, memory and endurance. None of them is a test."""
