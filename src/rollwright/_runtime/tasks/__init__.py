"""The workers that run the user's code, and their pools."""
