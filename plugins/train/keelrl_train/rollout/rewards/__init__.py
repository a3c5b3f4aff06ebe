"""Reward functions, and the calling of them."""
