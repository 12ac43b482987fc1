"""What people read: the HTML report, the model card, and the words that both use."""
