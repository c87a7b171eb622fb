"""Smoothing, cloud detection and gap filling for satellite image time series."""
