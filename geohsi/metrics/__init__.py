"""How good a map is: assessment, class areas and cross-validation."""
