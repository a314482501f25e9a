"""A simulation audit of error rates and power: ``python -m audit``."""
