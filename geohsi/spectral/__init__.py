"""Operations on spectra: projections, band matching, indices, libraries and unmixing."""
