"""Networks on crystals and molecules."""
