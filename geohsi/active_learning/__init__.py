"""Selecting the pixels to label, and finding wrong labels."""
