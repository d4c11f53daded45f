"""Measurements on a real server: `check`, `tune`, and the profile that stores their results."""
