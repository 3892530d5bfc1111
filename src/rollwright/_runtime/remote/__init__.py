"""Reward functions that run elsewhere: behind a URL, or in a Ray Serve deployment."""
