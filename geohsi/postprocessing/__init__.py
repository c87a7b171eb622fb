"""Post-processing: class selection, smoothing, the sieve, polygons and zonal statistics."""
