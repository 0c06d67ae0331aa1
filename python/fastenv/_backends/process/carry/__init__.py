"""Carrying what the script changed into workers that are not forks of it."""
