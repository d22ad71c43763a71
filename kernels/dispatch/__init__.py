"""Moves tokens to their experts' rows, and the weighted results back."""
