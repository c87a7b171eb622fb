"""Errors, argument checks, legends, provenance and atomic writes."""
