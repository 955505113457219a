"""Models of text: Transformer-XL and its conditioned forms, their samplers, and a CNN-LSTM."""
