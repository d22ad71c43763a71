"""Runs a test on several real processes, and checks what they compute."""
