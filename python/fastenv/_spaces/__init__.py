"""Spaces as arrays: the layout of observations, actions and infos."""
