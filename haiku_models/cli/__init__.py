"""The command line. It parses and prints, and holds no logic."""
