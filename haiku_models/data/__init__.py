"""Users' files to arrays. Knows no model."""
