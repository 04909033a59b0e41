"""Measurement operators: one class for each pattern basis."""
