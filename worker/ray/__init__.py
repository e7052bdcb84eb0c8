"""Stages as Ray jobs. Only `dashboard.py` imports Ray, and only `onecard serve --ray` imports that."""
