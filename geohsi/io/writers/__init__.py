"""Writing rasters, tile by tile and all or nothing."""
