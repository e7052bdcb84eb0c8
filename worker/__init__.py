"""Picks the next job and drives its stages' processes."""
