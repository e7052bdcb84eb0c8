"""The one training loop, and the losses as pure functions."""
