"""Placement, call order, failure policy and episode events: all that the faces have in common."""
