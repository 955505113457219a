"""What experiments on crystals and molecules share."""
