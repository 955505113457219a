"""Text: corpora, texts about graphs, and labelled texts."""
