"""Segmentation of scenes and series into objects, and of canopy heights into tree crowns."""
