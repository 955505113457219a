"""Contextual bandits: the players, and the learner that has them play."""
