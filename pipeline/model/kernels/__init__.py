"""Triton kernels for the decode step, on Ampere and later. Nothing imports them anywhere else."""
