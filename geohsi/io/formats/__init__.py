"""A file for each way of storing a raster."""
