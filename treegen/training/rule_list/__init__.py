"""The learner of ordered rule lists."""
