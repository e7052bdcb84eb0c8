"""The planner, and the moves between host and GPU."""
