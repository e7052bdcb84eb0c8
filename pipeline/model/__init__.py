"""The frozen backbone, its roles, and the rollout engine."""
