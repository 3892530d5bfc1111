"""Runs the workers on a Ray cluster. Ray itself is imported only when it is used."""
