"""The command line: one command a file. It parses and prints, and holds no logic."""
