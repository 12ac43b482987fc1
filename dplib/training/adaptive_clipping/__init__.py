"""How the clipping threshold is found and moved. No rule sees anything private without noise."""
