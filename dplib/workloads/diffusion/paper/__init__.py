"""The model of the DP-aware AdaLN-Zero paper, as `model: {preset: paper}`."""
