"""The registry's entries for each kind of data, with their small cases for the battery."""
