"""Drafters, acceptance estimates, the cost curve and the planner."""
